//! A gateway inside the test, on a clock that stands still until it is moved and a disk that can fail.

mod applications;
mod catalogue;
mod clock_steps;
mod disk;
mod formats;
mod model;
mod packets;
mod rates;
mod relaying;
mod rig;
mod timers;
mod wire;

use std::time::Duration;

use self::rig::Rig;
use self::wire::Wire;

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
