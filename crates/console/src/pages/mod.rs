//! One module for each page: `show` draws it, and `submit` takes its forms.
//! `limits` and `consumers` are parts that several pages share.

pub(crate) mod activity;
pub(crate) mod agents;
mod consumers;
pub(crate) mod device;
mod limits;
pub(crate) mod overview;
pub(crate) mod registries;
pub(crate) mod registry;
pub(crate) mod subscriptions;
pub(crate) mod tenant;
pub(crate) mod tokens;
pub(crate) mod welcome;
