use std::fmt;
use std::time::Duration;

use crate::{Dimension, Limit, LimitId, Quota, Scope, Unit, Window};

/// Which limit a request went over, and when it would pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exceeded {
    pub id: LimitId,
    pub scope: Scope,
    pub dimension: Dimension,
    /// `None` for a size or a count.
    pub window: Option<Window>,
    pub limit: u64,
    /// After this long with no other traffic, the same request passes every limit.
    /// `None` if waiting does not help.
    pub retry_after: Option<Duration>,
}

impl Exceeded {
    pub fn size(quota: Quota, limit: u64) -> Self {
        let row = quota.row();
        let dimension = if row.unit() == Unit::Bytes { Dimension::Bytes } else { Dimension::Requests };
        Self {
            id: LimitId::Builtin(quota),
            scope: row.scope(),
            dimension,
            window: None,
            limit,
            retry_after: None,
        }
    }

    pub(crate) fn rate(limit: &Limit, retry_after: Option<Duration>) -> Self {
        let Limit { id, scope, dimension, window, amount, .. } = *limit;
        Self { id, scope, dimension, window: Some(window), limit: amount, retry_after }
    }

    /// The retry time rounded up, as `Retry-After` needs it.
    pub fn retry_after_seconds(&self) -> Option<u64> {
        self.retry_after.map(|wait| wait.as_secs() + u64::from(wait.subsec_nanos() > 0))
    }
}

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, scope, dimension, limit, .. } = self;
        match (id, self.window) {
            // Monitoring written for Cloud IoT Core matches on this wording.
            (LimitId::Builtin(Quota::StateUpdatesPerDevice), _) if *limit == 1 => {
                write!(f, "Quota {id} exceeded: a device's state can be updated only once every 1s.")?;
            }
            (LimitId::Builtin(quota), _) => {
                write!(f, "Quota {id} exceeded: at most {limit} {}.", quota.row().counts)?
            }
            (_, window) => {
                let window = window.map_or("", Window::as_str);
                let scope = scope.as_str().replace('_', " ");
                write!(f, "Limit {id} exceeded: at most {limit} {dimension} per {window} {scope}.")?;
            }
        }
        match (self.retry_after_seconds(), self.window, self.dimension) {
            (Some(seconds), ..) => write!(f, " Slow down and retry in {seconds} s, or raise the limit."),
            (None, Some(_), _) => f.write_str(" This request alone is over it, so waiting will not help."),
            (None, None, Dimension::Bytes) => f.write_str(" Send less; waiting will not help."),
            (None, None, _) => f.write_str(" Remove some, or raise the limit."),
        }
    }
}
