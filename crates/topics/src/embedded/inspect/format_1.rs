//! Format 1 had a JSON file for each topic and subscription, and no manifest. Its records are the
//! present format's, so its segments stay as they are.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Finding, Severity};
use crate::disk::read_if_present;
use crate::embedded::manifest::{Manifest, Progress, StoredSubscription, StoredTopic};
use crate::embedded::segment::{self, Segment};
use crate::{Disk, Error, SubscriptionSettings, TopicSettings, versioned};

/// `TOPIC.topic`
#[derive(Deserialize)]
struct TopicFile {
    settings: TopicSettings,
    deleted: bool,
}

/// `TOPIC-ID.sub`
#[derive(Deserialize)]
struct SubscriptionFile {
    settings: SubscriptionSettings,
    #[serde(flatten)]
    progress: Progress,
}

pub(super) fn is_document(name: &str) -> bool {
    let finished = name.strip_suffix(".tmp").unwrap_or(name);
    topic_id(finished).is_some() || subscription_ids(finished).is_some()
}

/// The segments' sizes and times are left for their inspection to find. All count as stored just now.
pub(super) fn read(
    disk: &dyn Disk,
    names: &[String],
    findings: &mut Vec<Finding>,
) -> Result<Manifest, Error> {
    let mut manifest = Manifest::default();
    for (name, id) in names.iter().filter_map(|name| Some((name, topic_id(name)?))) {
        if let Some(TopicFile { settings, deleted }) = read_document(disk, name, findings)? {
            manifest.topics.insert(id, StoredTopic { deleted, ..StoredTopic::new(settings) });
        }
    }

    let mut segments: Vec<_> = names.iter().filter_map(|name| segment::parse_file_name(name)).collect();
    segments.sort_unstable();
    let of_subscriptions = names.iter().filter_map(|name| subscription_ids(name));
    let mut used: Vec<u32> =
        segments.iter().map(|(topic, _)| *topic).chain(of_subscriptions.map(|(topic, _)| topic)).collect();
    used.sort_unstable();
    used.dedup();
    for name in used.iter().map(|id| format!("{id:08x}.topic")).filter(|name| !names.contains(name)) {
        findings.push(Finding::in_topics(
            &name,
            Severity::Loss,
            "is missing. A repair saves its messages but no subscription",
        ));
    }

    for (name, (topic, id)) in names.iter().filter_map(|name| Some((name, subscription_ids(name)?))) {
        if let Some(SubscriptionFile { settings, progress }) = read_document(disk, name, findings)?
            && let Some(topic) = manifest.topics.get_mut(&topic)
        {
            topic.next = topic.next.max(progress.next);
            topic.subscriptions.insert(id, StoredSubscription { settings, progress });
        }
    }

    for (index, &(id, first)) in segments.iter().enumerate() {
        let Some(topic) = manifest.topics.get_mut(&id) else { continue };
        topic.next = topic.next.max(first);
        let following = segments.get(index + 1).filter(|(other, _)| *other == id);
        let end = following.map_or(topic.next, |(_, first)| *first);
        topic.segments.push_back(Segment { numbers: first..end, ..Segment::new(first, 0, 0) });
    }

    // Format 1 never deleted a topic's last segment.
    for (id, topic) in manifest.topics.iter().filter(|(_, topic)| topic.next > 1 && topic.segments.is_empty())
    {
        let problem = format!(
            "is missing, with all unread messages of {}. A repair gives them up",
            topic.settings.name
        );
        findings.push(Finding::in_topics(&format!("{id:08x}-*.log"), Severity::Loss, problem));
    }
    Ok(manifest)
}

fn read_document<T: DeserializeOwned>(
    disk: &dyn Disk,
    name: &str,
    findings: &mut Vec<Finding>,
) -> Result<Option<T>, Error> {
    let Some(json) = read_if_present(disk, name)? else { return Ok(None) };
    match versioned::read(name, &json) {
        Err(Error::Damaged { cause, .. }) => {
            findings.push(Finding::in_topics(
                name,
                Severity::Loss,
                format!("is short or altered ({cause}). A repair gives it up"),
            ));
            Ok(None)
        }
        read => read.map(Some),
    }
}

fn topic_id(name: &str) -> Option<u32> {
    u32::from_str_radix(name.strip_suffix(".topic")?, 16).ok()
}

fn subscription_ids(name: &str) -> Option<(u32, u32)> {
    let (topic, id) = name.strip_suffix(".sub")?.split_once('-')?;
    Some((u32::from_str_radix(topic, 16).ok()?, u32::from_str_radix(id, 16).ok()?))
}
