//! Numbers, times and payloads as people read them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use maud::{Markup, Render, html};
use weirgate_gateway::quota::Dimension;
use weirgate_gateway::registry::UnixMicros;

/// `12,345`.
pub(crate) fn count(number: u64) -> String {
    match number {
        ..1_000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1_000), number % 1_000),
    }
}

/// `1 device`, `2 devices`.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// `12.3k`.
pub(crate) fn compact(number: u64) -> String {
    scaled(number, 1_000.0, &["", "k", "M", "B", "T"])
}

/// A KB is 1,024 bytes, as in the quotas.
pub(crate) fn bytes(number: u64) -> String {
    scaled(number, 1_024.0, &[" B", " KB", " MB", " GB", " TB"])
}

/// `60 requests`, `2 KB`.
pub(crate) fn amount(number: u64, dimension: Dimension) -> String {
    match dimension {
        Dimension::Requests => counted(number, "request"),
        Dimension::Bytes => bytes(number),
        Dimension::Tokens => counted(number, "token"),
    }
}

fn scaled(number: u64, step: f64, units: &[&str; 5]) -> String {
    let (mut value, mut unit) = (number as f64, 0);
    while value >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let digits = if value < 100.0 { format!("{value:.1}") } else { format!("{value:.0}") };
    format!("{}{}", digits.trim_end_matches(".0"), units[unit])
}

/// In its largest unit: `5 min`.
pub(crate) fn span(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds} s"),
        60..3_600 => format!("{} min", seconds / 60),
        3_600..172_800 => format!("{} h", seconds / 3_600),
        172_800..63_115_200 => counted(seconds / 86_400, "day"),
        _ => counted(seconds / 31_557_600, "year"),
    }
}

/// `pattern` is that of `strftime`.
pub(crate) fn utc(time: UnixMicros, pattern: &str) -> String {
    Timestamp::from_microsecond(time).map_or("out of range".into(), |time| time.strftime(pattern).to_string())
}

pub(crate) fn exact_time(time: UnixMicros) -> String {
    utc(time, "%Y-%m-%d %H:%M:%S UTC")
}

/// `5 min ago` or `in 5 min`, with the exact time as its tooltip.
pub(crate) fn relative(time: UnixMicros, now: UnixMicros) -> Markup {
    let seconds = time.abs_diff(now) / 1_000_000;
    html! {
        time datetime=(utc(time, "%Y-%m-%dT%H:%M:%SZ")) title=(exact_time(time)) {
            @if seconds == 0 { "just now" } @else if time < now { (span(seconds)) " ago" } @else { "in " (span(seconds)) }
        }
    }
}

pub(crate) fn relative_or_never(time: Option<UnixMicros>, now: UnixMicros) -> Markup {
    time.map_or_else(|| html! { span.muted { "Never" } }, |time| relative(time, now))
}

/// A device's bytes: as they are if they are text, and otherwise in base64.
pub(crate) struct Payload {
    pub(crate) text: String,
    pub(crate) is_base64: bool,
}

impl Payload {
    /// Cut short after `most` bytes.
    pub(crate) fn of(data: &[u8], most: usize) -> Self {
        let is_readable = |text: &&str| !text.contains(|c: char| c.is_control() && !c.is_ascii_whitespace());
        let readable = str::from_utf8(data).ok().filter(is_readable);
        let shown = match readable {
            Some(text) => text[..text.floor_char_boundary(most)].to_owned(),
            None => STANDARD.encode(&data[..data.len().min(most)]),
        };
        Self { text: if data.len() > most { shown + "…" } else { shown }, is_base64: readable.is_none() }
    }
}

impl Render for Payload {
    fn render(&self) -> Markup {
        html! {
            @if self.text.is_empty() { p.muted { "Empty" } } @else { pre.payload { (self.text) } }
            @if self.is_base64 { p.hint { "Not text, so shown in base64." } }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_grouped_and_scaled() {
        assert_eq!([0, 999, 1_000, 12_005_000].map(count), ["0", "999", "1,000", "12,005,000"]);
        assert_eq!([100, 1_500, 250_000].map(compact), ["100", "1.5k", "250k"]);
        assert_eq!([0, 1_024, 524_288, u64::MAX].map(bytes), ["0 B", "1 KB", "512 KB", "16777216 TB"]);
    }

    #[test]
    fn a_payload_is_cut_between_characters_and_binary_becomes_base64() {
        assert_eq!(Payload::of("añb".as_bytes(), 2).text, "a…");
        assert_eq!(Payload::of(b"\x00\xff", 10).text, "AP8=");
        assert!(Payload::of(b"\x1b[2J", 10).is_base64);
    }

    #[test]
    fn a_time_from_a_wild_token_is_no_fault() {
        assert_eq!(exact_time(i64::MAX), "out of range");
        assert!(relative(i64::MIN, 1).into_string().contains("years ago"));
    }
}
