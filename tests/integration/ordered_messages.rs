//! Pipelines over a transport whose sends wait for their receives, as NCCL's do.

use std::sync::Arc;

use ashloom::parallel::Result;
use ashloom::parallel::comm::{Collective, Communicator, Message, Pending};
use ashloom::prelude::*;

use crate::common::*;

/// Added to a message's tag to make that of its receipt.
const RECEIPT: u64 = 1 << 40;

struct Rendezvous {
    inner: Arc<dyn Communicator>,
    asks_for_order: bool,
}

impl Communicator for Rendezvous {
    fn rank(&self) -> usize {
        self.inner.rank()
    }
    fn size(&self) -> usize {
        self.inner.size()
    }
    fn subgroup(&self, name: &str, members: &[usize]) -> Result<Arc<dyn Communicator>> {
        Ok(Arc::new(Self {
            inner: self.inner.subgroup(name, members)?,
            ..*self
        }))
    }
    fn start(&self, collective: Collective, tensors: Vec<Tensor<1>>) -> Result<Box<dyn Pending>> {
        self.inner.start(collective, tensors)
    }
    fn send(&self, to: usize, tag: u64, message: Message) -> Result<()> {
        self.inner.send(to, tag, message)?;
        self.inner.receive(to, tag + RECEIPT).map(drop)
    }
    fn receive(&self, from: usize, tag: u64) -> Result<Message> {
        let message = self.inner.receive(from, tag)?;
        self.inner
            .send(from, tag + RECEIPT, Message::default())
            .map(|()| message)
    }
    fn exchange(&self, operation: &str, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.inner.exchange(operation, bytes)
    }
    fn needs_ordered_messages(&self) -> bool {
        self.asks_for_order
    }
}

#[test]
fn no_schedule_deadlocks_when_each_send_waits_for_its_receive() {
    let model = built(&llama(8, |_| ()));
    let batches = random_batches(1, 24);
    let schedules = [
        ScheduleKind::Gpipe,
        ScheduleKind::OneFOneB,
        ScheduleKind::Interleaved,
        ScheduleKind::ZeroBubble,
    ];
    for (pp, schedule) in (2..=4).flat_map(|pp| schedules.map(|schedule| (pp, schedule))) {
        let layout = layout(2, 1, pp, |layout| {
            (layout.schedule, layout.zero) = (schedule, 2)
        });
        let builder = sgd_engine(&model, &layout);
        let over = |asks_for_order| {
            move |inner| {
                Arc::new(Rendezvous {
                    inner,
                    asks_for_order,
                }) as Arc<dyn Communicator>
            }
        };
        let ordered = try_steps(&builder, layout.ranks(), 1, &batches, over(true)).unwrap();
        assert!(
            ordered == run_steps(&builder, layout.ranks(), 1, &batches),
            "{layout}"
        );

        let evaluated = launch(layout.ranks(), Some(1), |world| {
            let engine = builder.build(over(true)(world))?;
            engine.evaluate(
                1,
                &engine
                    .micro_batches(24, 1, |row| Result::<Sample>::Ok(batches[0][row].clone()))?,
            )
        });
        assert_eq!(
            evaluated.unwrap()[0].loss,
            ordered.losses[0].loss,
            "{layout}"
        );
        if schedule == ScheduleKind::OneFOneB {
            let unordered =
                try_steps(&builder, layout.ranks(), 1, &batches, over(false)).unwrap_err();
            assert!(
                unordered.to_string().contains("no rank can go on"),
                "{unordered}"
            );
        }
    }
}
