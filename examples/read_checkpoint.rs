//! Lists a checkpoint's tensors and reads the first few values of each, however large they are and whoever wrote them.
//!
//! `cargo run --release --example read_checkpoint RUN/checkpoints/step-00000100`

use ashloom::store::{Budget, Checkpoint, Location, Region};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args()
        .nth(1)
        .ok_or("usage: read_checkpoint CHECKPOINT")?;
    // ANCHOR: read
    let mut checkpoint = Checkpoint::open(Location::parse(&path)?, Budget::default())?;
    for (name, tensor) in checkpoint.manifest().tensors.clone() {
        // Any box will do; this one is a corner.
        let corner = Region::new(tensor.shape.iter().map(|&len| 0..len.min(2)));
        let mut values = vec![0.0; corner.len()];
        checkpoint.read(&name, &corner, &mut values)?;
        println!("{name} {:?} {values:.4?}", tensor.shape);
    }
    // ANCHOR_END: read
    Ok(())
}
