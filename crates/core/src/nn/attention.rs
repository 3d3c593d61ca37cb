use ashloom_kernels::DropoutMask;
use burn::Tensor;
use burn::tensor::TensorData;

use super::Dropout;
use crate::kernels::Qkv;
use crate::ops::attention::{Settings, attention};
use crate::ops::cast::narrow;
use crate::{Context, Result, Split};

/// Causal attention with grouped KV heads. It stops at document boundaries and uses the generation cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attention {
    scale: Option<f32>,
    window: Option<usize>,
    dropout: Dropout,
}

impl Attention {
    /// Attention to all earlier tokens, with scores divided by the root of the head's size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies scores by `scale`, which must be positive, instead.
    #[must_use]
    pub fn with_scale(self, scale: f32) -> Self {
        Self {
            scale: Some(scale),
            ..self
        }
    }

    /// Lets a token see only the last `window` tokens, itself included.
    #[must_use]
    pub fn with_window(self, window: usize) -> Self {
        Self {
            window: Some(window),
            ..self
        }
    }

    /// Drops attention weights during training.
    #[must_use]
    pub fn with_dropout(self, dropout: Dropout) -> Self {
        Self { dropout, ..self }
    }

    /// # Shapes
    /// `q` lies along the heads, `k` and `v` along an axis whose size divides theirs, all with entries of one width.
    /// The result lies along the heads.
    pub fn forward(&self, q: Split, k: Split, v: Split, ctx: &Context) -> Result<Split> {
        let (axis, head_dim, heads) = (q.axis, q.axis.width(), q.share(ctx).entries);
        k.check_axis(k.axis.of_width(head_dim), ctx)?;
        v.check_axis(k.axis, ctx)?;
        let scale = self.scale.unwrap_or((head_dim as f32).sqrt().recip());
        if !(scale > 0.0 && scale.is_finite()) || self.window == Some(0) {
            return Err(
                ctx.mistake("attention needs a positive scale and a window of at least 1".into())
            );
        }
        let mut kv = [for_heads_of(&q, k, ctx)?, for_heads_of(&q, v, ctx)?].map(|x| narrow(ctx, x));
        if let Some(cache) = ctx.pass.cache {
            kv = cache.borrow_mut().extend(ctx.next_site(), kv);
        }
        let [k, v] = kv;
        let dropout = self
            .dropout
            .active_rate(ctx)
            .map(|rate| (DropoutMask::new(rate), ctx.next_site()));
        let settings = Settings {
            head_dim,
            scale,
            window: self.window,
            heads,
            dropout,
        };
        Ok(Split {
            tensor: attention(
                ctx,
                Qkv {
                    q: narrow(ctx, q.tensor),
                    k,
                    v,
                },
                settings,
            )?,
            axis,
        })
    }
}

/// Keys or values arranged so that equal, consecutive groups of this rank's query heads use one each.
fn for_heads_of(q: &Split, kv: Split, ctx: &Context) -> Result<Tensor<3>> {
    let (heads, held, group) = (
        q.share(ctx).entries,
        kv.share(ctx).entries,
        q.axis.size() / kv.axis.size(),
    );
    if !q.axis.size().is_multiple_of(kv.axis.size())
        || heads.start / group < held.start
        || (heads.end - 1) / group >= held.end
    {
        return Err(ctx.mistake(format!(
            "the heads of {} cannot be grouped by {}",
            q.axis, kv.axis
        )));
    }
    let [batch, seq, width] = q.tensor.dims();
    // Decided by what is the same on every peer, so that all record the same graph.
    let is_cut_alike = kv.share(ctx).is_cut(kv.axis) == q.share(ctx).is_cut(q.axis);
    if (is_cut_alike || kv.axis.size() == 1)
        && (held.len() == 1 || heads == (held.start * group..held.end * group))
    {
        return Ok(kv.tensor);
    }
    let used: Vec<i32> = heads
        .clone()
        .map(|head| (head / group - held.start) as i32)
        .collect();
    let used = Tensor::from_data(TensorData::new(used, [heads.len()]), &ctx.device());
    Ok(kv
        .into_entries()
        .select(2, used)
        .reshape([batch, seq, width]))
}
