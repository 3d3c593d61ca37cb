//! Activations and their gradients as messages. Shapes travel with them, so micro-batches may differ
//! in size.

use ashloom_core::engine::Activations;
use ashloom_core::{Axis, Model, Param};
use serde::{Deserialize, Serialize};

use crate::comm::Message;
use crate::error::{Error, Result};

#[derive(Serialize, Deserialize)]
struct Header {
    shapes: Vec<[usize; 3]>,
    /// The name of each value that a part keeps for later ones, and the axis that it is split along.
    carried: Vec<(String, Option<WireAxis>)>,
}

#[derive(Serialize, Deserialize)]
struct WireAxis {
    name: String,
    size: usize,
    width: usize,
}

/// What goes from one chunk to another.
#[derive(Default)]
pub(super) struct Parcel {
    pub trained: Activations,
    /// Empty without a frozen model, and in the backward pass.
    pub frozen: Activations,
}

pub(super) fn encode(parcel: Parcel) -> Result<Message> {
    let mut flat_tensors = Vec::new();
    let headers = [parcel.trained, parcel.frozen].map(|activations| {
        let mut header = Header {
            shapes: Vec::new(),
            carried: Vec::new(),
        };
        for tensor in activations.tensors {
            header.shapes.push(tensor.dims());
            flat_tensors.push(tensor.flatten(0, 2));
        }
        for (name, axis) in activations.carried {
            header.carried.push((name, axis.map(WireAxis::of)));
        }
        header
    });

    let header = serde_json::to_vec(&headers).map_err(garbled)?;
    Ok(Message::new(header, flat_tensors))
}

pub(super) fn decode(message: Message, model: &Model, frozen_model: &Model) -> Result<Parcel> {
    let [of_trained, of_frozen]: [Header; 2] =
        serde_json::from_slice(&message.header).map_err(garbled)?;
    let mut flat_tensors = message.tensors.into_iter();
    let mut unpack = |header: Header, model: &Model| -> Result<Activations> {
        let mut activations = Activations::default();
        for (shape, flat) in header.shapes.into_iter().zip(&mut flat_tensors) {
            activations.tensors.push(flat.reshape(shape));
        }
        for (name, wire_axis) in header.carried {
            let axis = wire_axis.map(|axis| axis.restore(model)).transpose()?;
            activations.carried.push((name, axis));
        }
        Ok(activations)
    };
    Ok(Parcel {
        trained: unpack(of_trained, model)?,
        frozen: unpack(of_frozen, frozen_model)?,
    })
}

impl WireAxis {
    fn of(axis: Axis) -> Self {
        Self {
            name: axis.name().to_owned(),
            size: axis.size(),
            width: axis.width(),
        }
    }

    /// An axis's name is a static string, so it is looked up among the model's own.
    fn restore(self, model: &Model) -> Result<Axis> {
        let mut axes = model.params().iter().flat_map(Param::axes);
        let Some(known) = axes.find(|axis| axis.name() == self.name) else {
            return Err(Error::Layout(format!(
                "a value along `{}`, which is no parameter's axis, crosses stages; keep it whole",
                self.name
            )));
        };
        Ok(Axis::new(known.name(), self.size).of_width(self.width))
    }
}

fn garbled(error: serde_json::Error) -> Error {
    Error::Communication(format!("a message between stages is garbled: {error}"))
}
