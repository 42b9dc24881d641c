//! Which filters an application may have. One that can match nothing would skip every message.

use crate::{Refusal, names};

const MAX_FILTER_BYTES: usize = 1024;
/// The fixed `device_id_bytes`.
const MAX_DEVICE_ID_BYTES: usize = 256;
const KINDS: [&str; 3] = ["events", "state", "presence"];
const TOPICS: &str = "Messages arrive on /devices/DEVICE/events, /devices/DEVICE/events/SUBFOLDER, /devices/DEVICE/state and /devices/DEVICE/presence.";

pub(super) fn check(filter: &str) -> Result<(), Refusal> {
    let Err(fault) = find_fault(filter) else { return Ok(()) };
    let repaired = repair(filter);
    let allowed = match find_fault(&repaired) {
        Ok(()) => format!("{fault} Subscribe to {} instead.", Refusal::quote(&repaired)),
        Err(_) => format!("{fault} {TOPICS} Subscribe to \"/devices/#\" for all of them."),
    };
    Err(Refusal::ForbiddenTopic { topic: Refusal::quote(filter), allowed })
}

/// An error says why no topic that is ever sent can match.
fn find_fault(filter: &str) -> Result<(), &'static str> {
    if filter.len() > MAX_FILTER_BYTES {
        return Err("A filter has at most 1024 bytes.");
    }
    if filter.starts_with("$share/") {
        return Err("Shared subscriptions are not served; Pub/Sub clients can share one.");
    }
    let mut levels: Vec<&str> = filter.split('/').collect();
    let is_open_ended = levels.pop_if(|last| *last == "#").is_some();
    if levels.contains(&"#") {
        return Err("A # must be a filter's last level.");
    }

    let can_be = |place: usize, is_possible: fn(&str) -> bool| match levels.get(place) {
        Some(&level) => level == "+" || is_possible(level),
        None => is_open_ended,
    };
    if !can_be(0, str::is_empty) || !can_be(1, |level| level == "devices") {
        return Err("Every topic starts with /devices/, with that first slash and in lower case.");
    }
    if !can_be(2, is_device) {
        return Err(
            "After /devices/ comes a +, a device's id or its numId. A device whose id holds a + goes by its numId.",
        );
    }
    if !can_be(3, |level| KINDS.contains(&level)) {
        return Err("After the device comes events, state or presence, in lower case.");
    }
    match levels.as_slice() {
        [_, _, _, kind, subfolder @ ..] if !subfolder.is_empty() => {
            find_fault_in_subfolder(kind, subfolder, is_open_ended)
        }
        _ => Ok(()),
    }
}

fn find_fault_in_subfolder(kind: &str, levels: &[&str], is_open_ended: bool) -> Result<(), &'static str> {
    if !matches!(kind, "events" | "+") {
        return Err("Nothing follows state or presence.");
    }
    if levels == [""] && !is_open_ended {
        return Err("An event without a subfolder has no slash at its end.");
    }
    // The shortest subfolder that matches has an empty level for each +.
    let shortest: Vec<&str> = levels.iter().map(|&level| if level == "+" { "" } else { level }).collect();
    names::check_subfolder("", &shortest.join("/")).map_err(|_| {
        "A subfolder has at most 256 characters and no control character, and a + or # must be a whole level."
    })
}

fn is_device(level: &str) -> bool {
    match names::as_num_id(level) {
        Some(num_id) => num_id.to_string() == level,
        None => !level.contains('+') && names::check_id("", level, MAX_DEVICE_ID_BYTES).is_ok(),
    }
}

/// Undoes the usual slips. The result may still be faulty.
fn repair(filter: &str) -> String {
    let mut filter = filter.trim();
    if let Some((_group, shared)) = filter.strip_prefix("$share/").and_then(|rest| rest.split_once('/')) {
        filter = shared;
    }
    let mut levels = vec![String::new()];
    for level in filter.trim_matches('/').split('/') {
        let is_fixed_word = matches!(levels.len(), 1 | 3);
        levels.push(match level {
            "*" => "+".to_owned(),
            _ if is_fixed_word => level.to_ascii_lowercase(),
            _ => level.to_owned(),
        });
    }
    levels.join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_that_can_match_is_allowed() {
        let longest = format!("/devices/+/events/{}/#", "é".repeat(256));
        for filter in [
            "#",
            "/#",
            "+/#",
            "+/+/+/+",
            "/devices/#",
            "/devices/pump/#",
            "/devices/Pump-1.a%~_/state",
            "/devices/2820000000000001/events",
            "/devices/+/state/#",
            "/devices/+/presence",
            "/devices/+/+/alarms",
            "/devices/+/events/+",
            "/devices/+/events/alarms/",
            "/devices/+/events//",
            "/devices/+/events//#",
            &longest,
        ] {
            assert_eq!(check(filter), Ok(()), "{filter}");
        }
    }

    #[test]
    fn a_filter_that_cannot_is_refused_with_one_that_can() {
        let long_subfolder = format!("/devices/+/events/{}", "x".repeat(257));
        let long_id = format!("/devices/{}/state", "x".repeat(257));
        for (filter, advice) in [
            ("devices/+/events/#", "/devices/+/events/#"),
            ("//devices/+/state", "/devices/+/state"),
            (" /devices/+/state ", "/devices/+/state"),
            ("/Devices/Pump/EVENTS/Alarms", "/devices/Pump/events/Alarms"),
            ("/devices/+/events/", "/devices/+/events"),
            ("/devices/+/state/", "/devices/+/state"),
            ("/devices/*/events", "/devices/+/events"),
            ("$share/group//devices/+/state", "/devices/+/state"),
            ("", "/devices/#"),
            ("+", "/devices/#"),
            ("+/+/events", "/+/+/events"),
            ("$SYS/#", "/devices/#"),
            ("projects/farm/topics/events", "/devices/#"),
            ("/devices/+", "/devices/#"),
            ("/devices/#/state", "/devices/#"),
            ("/devices/+/config", "/devices/#"),
            ("/devices/+/commands/#", "/devices/#"),
            ("/devices/+/state/x", "/devices/#"),
            ("/devices/+/presence/+", "/devices/#"),
            ("/devices//events", "/devices/#"),
            ("/devices/ab/events", "/devices/#"),
            ("/devices/007/events", "/devices/#"),
            ("/devices/1pump/events", "/devices/#"),
            ("/devices/pump+1/events", "/devices/#"),
            ("/devices/{device}/events", "/devices/#"),
            ("/devices/+/events/a#", "/devices/#"),
            ("/devices/+/events/a\0b", "/devices/#"),
            (&long_subfolder, "/devices/#"),
            (&long_id, "/devices/#"),
        ] {
            let refusal = check(filter).expect_err(filter).to_string();
            assert!(refusal.contains(&format!("Subscribe to \"{advice}\"")), "{refusal}");
            assert_eq!(check(advice), Ok(()));
        }
    }
}
