use std::time::Duration;

use crate::Instant;

/// How long after a late admission the sender's on-time messages can still collide with it.
const AFTERMATH: Duration = Duration::from_secs(1);

/// Tracks whether we are the reason that one sender's messages arrive in a heap.
///
/// A socket cannot tell a backlog from a burst. So while we are behind, and shortly after, a sender
/// is paced rather than refused, up to what one that keeps to its limits could have sent.
#[derive(Debug, Default)]
pub struct Backlog(Option<Box<Episode>>);

#[derive(Debug)]
struct Episode {
    since: Instant,
    /// When we last stopped reading, until the socket is drained.
    behind_since: Option<Instant>,
    /// Whether we stopped for a reason other than pacing this very backlog.
    stalled: bool,
    lateness: Duration,
    ends: Instant,
}

/// Why a request over its limit may be paced instead of refused.
#[derive(Clone, Copy, Debug)]
pub struct Excuse {
    pub(crate) since: Instant,
    /// When we read the request. It was sent no later.
    pub(crate) arrived: Instant,
    /// A longer wait than this cannot be our doing.
    pub(crate) longest_wait: Duration,
}

impl Backlog {
    /// We have not read since `from`, for a reason of our own: a slow disk, a blocked project.
    pub fn stalled(&mut self, from: Instant) {
        let episode = self.0.get_or_insert_with(|| {
            Box::new(Episode {
                since: from,
                behind_since: None,
                stalled: true,
                lateness: Duration::ZERO,
                ends: from,
            })
        });
        if episode.behind_since.is_none() {
            episode.since = from;
        }
        episode.stalled = true;
        episode.behind_since = Some(episode.behind_since.map_or(from, |since| since.min(from)));
    }

    /// We held back an excused request at `now`. Unlike a stall, this does not
    /// start the count anew, so a sender that really is too fast runs out of excuse.
    pub fn paced(&mut self, now: Instant) {
        if let Some(episode) = &mut self.0 {
            episode.behind_since.get_or_insert(now);
        }
    }

    /// Everything that the sender has sent has been admitted.
    pub fn drained(&mut self, now: Instant) {
        let Some(episode) = &mut self.0 else { return };
        let Some(behind_since) = episode.behind_since.take() else { return };
        episode.lateness = episode.lateness.max(now.since(behind_since));
        episode.ends = now + AFTERMATH;
        if std::mem::take(&mut episode.stalled) {
            // What the stall earned and the sender did not use is forfeited.
            episode.since = now;
        }
    }

    /// The excuse, if there is one, for a request that we read at `arrived`.
    pub fn excuse(&mut self, arrived: Instant, now: Instant) -> Option<Excuse> {
        self.0.take_if(|episode| episode.behind_since.is_none() && episode.ends <= now);
        let episode = self.0.as_ref()?;
        let behind = episode.behind_since.map_or(Duration::ZERO, |since| now.since(since));
        Some(Excuse { since: episode.since, arrived, longest_wait: episode.lateness.max(behind) + AFTERMATH })
    }
}
