//! What an import says: each problem as it is found, then a summary.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher as _, RandomState};
use std::io::{self, IsTerminal as _};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::advice::Footprint;
use super::is_gateway;
use crate::exit::Exit;
use crate::output::{Output, counted, items, json_line, note, printable, progress, say, str_of};
use crate::remote::Remote;

const MAX_REMARKS: usize = 100;
/// Past this many, a dry run no longer notices that a device stands twice.
const MAX_REMEMBERED: usize = 4_000_000;
/// How often progress is written where there is no terminal to redraw it on.
const LOG_EVERY: Duration = Duration::from_secs(5);

pub(super) struct Report {
    pub(super) file: String,
    out: Output,
    dry_run: bool,
    progress: ProgressBar,
    last_logged: Instant,
    /// The problems of the present batch, each with its line.
    unprinted: Vec<(u64, String)>,
    remarks: HashSet<String>,
    counts: BTreeMap<Count, u64>,
    footprint: Footprint,
    /// From a hash of a new device's name to one of its keys, or to zero if it has none.
    created: HashMap<u64, u64>,
    hasher: RandomState,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Count {
    Created,
    Updated,
    Unchanged,
    Refused,
    Blocked,
    NoKey,
    KeysExpired,
    Settings,
}

impl Report {
    pub(super) fn new(out: Output, dry_run: bool) -> Self {
        let (file, unprinted, remarks, counts, footprint, created, hasher) = Default::default();
        let (progress, last_logged) = (progress(), Instant::now());
        Self {
            file,
            out,
            dry_run,
            progress,
            last_logged,
            unprinted,
            remarks,
            counts,
            footprint,
            created,
            hasher,
        }
    }

    pub(super) fn refused(&mut self, line: u64, name: &str, rows: u64, cause: &str) {
        *self.counts.entry(Count::Refused).or_default() += rows;
        let others =
            if rows > 1 { format!(" (with {} after it)", counted(rows - 1, "row")) } else { String::new() };
        self.problem(line, name, "refused", &format!("not imported{others}: {cause}"));
    }

    pub(super) fn remark(&mut self, line: u64, remark: &str) {
        if self.remarks.len() < MAX_REMARKS && self.remarks.insert(remark.to_owned()) {
            self.problem(line, "", "remark", remark);
        }
    }

    pub(super) fn registry(&mut self, name: &str, reply: &Value, is_described: bool) {
        self.footprint.note_registry(name, reply, is_described);
    }

    pub(super) fn setting(&mut self, name: &str, fields: &Value, is_new: bool) {
        if is_new {
            self.add(Count::Settings);
            self.footprint.note_setting(name, fields);
        }
    }

    pub(super) fn device(&mut self, line: u64, registry: &str, device: &Value, outcome: &Value) {
        let id = str_of(&device["id"]);
        let count = match str_of(&outcome["outcome"]) {
            // There may be very many of these, and the summary has the cure.
            "REFUSED" if outcome["quota"] == "devices_per_project" => {
                self.footprint.note_device(registry, false);
                return self.add(Count::Refused);
            }
            "REFUSED" => return self.refused(line, id, 1, str_of(&outcome["message"])),
            "CREATED" => Count::Created,
            "UPDATED" => Count::Updated,
            _ => Count::Unchanged,
        };
        let Some(count) = self.compare_with_earlier_rows(registry, device, count) else {
            return self.refused(line, id, 1, "An earlier row has this id with other keys.");
        };
        self.add(count);
        if count == Count::Created {
            self.footprint.note_device(registry, true);
        }
        self.footprint.note_role(
            registry,
            is_gateway(device) && count != Count::Unchanged,
            device["gateways"].is_array(),
        );
        let (count, kind, cause) = match str_of(&outcome["obstacle"]) {
            "BLOCKED" => (Count::Blocked, "blocked", "it is blocked"),
            "NO_KEY" => (Count::NoKey, "noKey", "it has no key, and no gateway"),
            "KEYS_EXPIRED" => (Count::KeysExpired, "keysExpired", "all of its keys have expired"),
            _ => return,
        };
        self.add(count);
        self.problem(line, id, kind, &format!("cannot connect: {cause}."));
    }

    /// In a dry run the gateway forgets each batch, so it calls a device new each time that it stands.
    /// `None` if the row contradicts an earlier one.
    fn compare_with_earlier_rows(&mut self, registry: &str, device: &Value, count: Count) -> Option<Count> {
        let keys = items(&device["credentials"])
            .iter()
            .flat_map(|it| str_of(&it["publicKey"]["key"]).split_whitespace());
        let keys = Some(keys.collect::<String>())
            .filter(|keys| !keys.is_empty())
            .map_or(0, |it| self.hasher.hash_one(it) | 1);
        let has_room = self.created.len() < MAX_REMEMBERED;
        match self.created.entry(self.hasher.hash_one((registry, str_of(&device["id"])))) {
            Entry::Vacant(entry) if has_room && count == Count::Created && (self.dry_run || keys == 0) => {
                entry.insert(keys);
            }
            Entry::Occupied(mut entry) if *entry.get() == 0 && keys != 0 => {
                entry.insert(keys);
                self.counts.entry(Count::NoKey).and_modify(|count| *count = count.saturating_sub(1));
                return Some(Count::Updated);
            }
            Entry::Occupied(entry) if count == Count::Created => {
                return (keys == 0 || keys == *entry.get()).then_some(Count::Unchanged);
            }
            _ => {}
        }
        Some(count)
    }

    fn add(&mut self, count: Count) {
        *self.counts.entry(count).or_default() += 1;
    }

    fn count(&self, count: Count) -> u64 {
        self.counts.get(&count).copied().unwrap_or_default()
    }

    fn problem(&mut self, line: u64, name: &str, kind: &str, message: &str) {
        let name = &name[..name.floor_char_boundary(1_024)];
        let text = if self.out.json {
            json_line(
                &json!({ "file": self.file, "line": line, "name": name, "problem": kind, "message": message }),
            )
        } else {
            printable(&format!(
                "{}:{line}: {name}{}{message}",
                self.file,
                if name.is_empty() { "" } else { ": " }
            ))
        };
        self.unprinted.push((line, text));
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.unprinted.sort_by_key(|(line, _)| *line);
        let printed = self.progress.suspend(|| self.unprinted.drain(..).try_for_each(|(_, text)| say(text)));
        let done =
            [Count::Created, Count::Updated, Count::Unchanged, Count::Refused].map(|it| self.count(it));
        let status = format!("{}: {} so far", printable(&self.file), counted(done.iter().sum(), "row"));
        if !io::stderr().is_terminal() && self.last_logged.elapsed() >= LOG_EVERY {
            self.last_logged = Instant::now();
            note(&status);
        }
        self.progress.set_message(status);
        // An import that nobody reads any more must not pass for one that is complete.
        printed.map_err(|error| {
            Exit::Failed.because(format!("the import stopped, since its report cannot be written: {error}"))
        })
    }

    /// `outcome` is the failure that ended the import early, if one did.
    pub(super) async fn finish(mut self, remote: &Remote, outcome: Result<()>) -> Result<()> {
        let outcome = outcome.and(self.flush());
        self.progress.finish_and_clear();
        if let Err(error) = outcome {
            if !self.dry_run && self.count(Count::Created) > 0 {
                note(format_args!(
                    "Stopped after {}. Run it again to go on.",
                    counted(self.count(Count::Created), "device")
                ));
            }
            return Err(error);
        }
        let advice = self.footprint.advise(remote, self.dry_run).await?;
        let (created, refused) = (
            self.count(Count::Created).saturating_sub(advice.would_not_fit),
            self.count(Count::Refused) + advice.would_not_fit,
        );
        let [updated, unchanged, blocked, no_key, expired, settings] = [
            Count::Updated,
            Count::Unchanged,
            Count::Blocked,
            Count::NoKey,
            Count::KeysExpired,
            Count::Settings,
        ]
        .map(|it| self.count(it));
        let registries = self.footprint.new_registries();
        if self.out.json {
            say(json_line(&json!({
                "dryRun": self.dry_run, "created": created, "updated": updated, "unchanged": unchanged, "refused": refused,
                "blocked": blocked, "noKey": no_key, "keysExpired": expired, "registries": registries, "settings": settings,
                "notes": advice.notes, "commands": advice.commands,
            })))?;
        } else {
            let verb = if self.dry_run { "Dry run: would create" } else { "Created" };
            let mut summary =
                format!("{verb} {} and {}", counted(created, "device"), counted(registries, "registry"));
            for (count, label) in [
                (settings, if settings == 1 { "setting applied" } else { "settings applied" }),
                (updated, "updated"),
                (unchanged, "there already"),
                (refused, "not imported"),
                (blocked, "blocked"),
                (no_key, "with no key"),
                (expired, "with only expired keys"),
            ] {
                summary.extend((count > 0).then(|| format!("; {count} {label}")));
            }
            say(format_args!("{summary}."))?;
            if no_key > 0 {
                say(
                    "`gcloud iot devices list` holds no keys. Import what `describe` printed, or a CSV of keys, to fill them in.",
                )?;
            }
            advice.notes.iter().try_for_each(|line| say(printable(line)))?;
            advice.commands.iter().try_for_each(|command| say(format_args!("  {}", printable(command))))?;
        }
        // A block is the operator's own doing, so it is listed and is no failure.
        let faults = [(refused, "row", "not imported"), (no_key + expired, "device", "without a usable key")];
        let faults = faults
            .iter()
            .filter(|(count, ..)| *count > 0)
            .map(|(count, noun, state)| format!("{} {state}", counted(*count, noun)));
        let faults = faults.collect::<Vec<_>>().join(", ");
        if faults.is_empty() { Ok(()) } else { Err(Exit::Partial.because(faults)) }
    }
}
