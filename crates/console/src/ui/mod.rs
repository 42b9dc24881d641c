//! The parts that pages are made of. `maud` escapes every value that is not itself markup.

pub(crate) mod chart;
pub(crate) mod format;
pub(crate) mod forms;
pub(crate) mod icons;
pub(crate) mod layout;
pub(crate) mod links;
mod storage;
pub(crate) mod widgets;
