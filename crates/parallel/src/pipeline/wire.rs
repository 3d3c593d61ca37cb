//! Activations and their gradients as messages. Shapes travel with them, so micro-batches may differ in size.

use ashloom_core::engine::Activations;
use ashloom_core::{Axis, Model, Param};
use serde::{Deserialize, Serialize};

use crate::comm::Message;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
struct Header {
    shapes: Vec<[usize; 3]>,
    carried: Vec<(String, Option<WireAxis>)>,
}

/// An axis by its name, size and width.
type WireAxis = (String, usize, usize);

fn garbled(error: serde_json::Error) -> Error {
    Error::Communication(format!("a message between stages is garbled: {error}"))
}

pub(super) fn encode(Activations { tensors, carried }: Activations) -> Result<Message> {
    let describe = |axis: Axis| (axis.name().to_owned(), axis.size(), axis.width());
    let header = Header {
        shapes: tensors.iter().map(|tensor| tensor.dims()).collect(),
        carried: carried
            .into_iter()
            .map(|(name, axis)| (name, axis.map(describe)))
            .collect(),
    };
    let tensors = tensors
        .into_iter()
        .map(|tensor| tensor.flatten(0, 2))
        .collect();
    Ok(Message {
        header: serde_json::to_vec(&header).map_err(garbled)?,
        tensors,
    })
}

pub(super) fn decode(message: Message, model: &Model) -> Result<Activations> {
    let Header { shapes, carried } = serde_json::from_slice(&message.header).map_err(garbled)?;
    // An axis's name is a static string, so it is looked up among the model's own.
    let restore = |(name, size, width): WireAxis| {
        let known = model.params().iter().flat_map(Param::axes).find(|axis| axis.name() == name).ok_or_else(|| {
            Error::Layout(format!(
                "a value along `{name}`, which is no parameter's axis, crosses stages; keep it whole"
            ))
        });
        known.map(|known| Axis::new(known.name(), size).of_width(width))
    };
    Ok(Activations {
        tensors: message
            .tensors
            .into_iter()
            .zip(shapes)
            .map(|(tensor, shape)| tensor.reshape(shape))
            .collect(),
        carried: carried
            .into_iter()
            .map(|(name, axis)| Ok((name, axis.map(restore).transpose()?)))
            .collect::<Result<_>>()?,
    })
}
