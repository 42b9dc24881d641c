//! The catalogue of limits, sliding windows and all-or-nothing admission.
//!
//! This crate does no I/O and reads no clock: the caller owns the ledgers and supplies `now`.
//!
//! ```
//! use weirgate_quota::{Charge, Instant, Ledger, Ledgers, Limits, Operation, Verdict};
//!
//! let limits = Limits::default();
//! let mut device = Ledger::default();
//! let mut report_state = |millis| {
//!     let ledgers = Ledgers { device: Some(&mut device), ..Ledgers::default() };
//!     limits.admit(&Charge::new(Operation::HttpState, 20), ledgers, Instant::from_millis(millis))
//! };
//! assert!(matches!(report_state(0), Verdict::Admit(_)));
//! assert!(matches!(report_state(500), Verdict::Refuse(_)));
//! assert!(matches!(report_state(1000), Verdict::Admit(_)));
//! ```

mod admission;
mod backlog;
mod catalogue;
mod census;
mod exceeded;
mod ledger;
mod limit;
mod limits;
mod meter;
mod share;
mod time;

#[cfg(test)]
mod guarantees;
#[cfg(test)]
mod share_tests;

pub use admission::{Charge, Ledgers, Verdict};
pub use backlog::{Backlog, Excuse};
pub use catalogue::{Kind, Quota, Row, Unit};
pub use census::{Census, LastCounted};
pub use exceeded::Exceeded;
pub use ledger::{Ledger, Subject, TenantLedger};
pub use limit::{Action, Dimension, Limit, LimitId, Operation, Scope, Setting, Window};
pub use limits::Limits;
pub use share::{Allowance, Fit, Grant, Holding, Moment, Other, Pool, Share, Stake, Urgency, Want};
pub use time::Instant;
