//! Usage over 24 hours, one bar a quarter of an hour, against a limit.
//!
//! Positions are percentages, so the chart fills any width while its text keeps its size.

use maud::{Markup, html};
use weirgate_gateway::Period;
use weirgate_gateway::quota::{Dimension, Window};
use weirgate_gateway::registry::UnixMicros;

use super::format::{amount, bytes, compact, counted, utc};
use super::widgets::percent;

const BARS: usize = 96;
/// A limit further above the usage than this is left off, or the bars would be flat.
const HEADROOM: u64 = 8;

pub(crate) struct Chart<'a> {
    pub(crate) periods: &'a [Period],
    pub(crate) dimension: Dimension,
    /// Without one, a bar is the total of its quarter of an hour.
    pub(crate) limit: Option<(u64, Window)>,
    pub(crate) now: UnixMicros,
}

impl Chart<'_> {
    pub(crate) fn draw(&self) -> Markup {
        let day = self.day();
        let values = self.values(&day);
        let peak = values.iter().copied().max().unwrap_or_default();
        let limit = self.limit.map(|(limit, _)| limit);
        let drawn_limit = limit.filter(|&limit| peak == 0 || limit / HEADROOM <= peak);
        let top = self.top(peak.max(drawn_limit.unwrap_or_default()));
        let (height, slot) = (|value| percent(value, top), 100.0 / BARS as f64);
        let is_near = |value| limit.is_some_and(|limit| value > 0 && percent(value, limit) >= 90.0);
        let share = |value: f64| format!("{value:.2}%");
        let summary =
            format!("{} over 24 hours. The highest is {}.", self.meaning(), amount(peak, self.dimension));
        html! {
            figure.chart {
                svg role="img" aria-label=(summary) {
                    @for value in [0, top / 2, top] {
                        @let y = share(100.0 - height(value));
                        line.grid x1="0" x2="100%" y1=(y) y2=(y) {}
                        text x="-8" y=(y) dy="4" text-anchor="end" { (self.short(value)) }
                    }
                    @for (index, (period, &value)) in day.iter().zip(&values).enumerate() {
                        @let (x, refused) = (share((index as f64 + 0.12) * slot), period.totals[3]);
                        @let (time, width) = (utc(period.start * 1_000_000, "%H:%M UTC"), share(slot * 0.76));
                        @if value > 0 {
                            @let size = height(value).max(1.5);
                            rect.bar.near[is_near(value)] x=(x) y=(share(100.0 - size)) width=(width) height=(share(size)) {
                                title { (time) ": " (amount(value, self.dimension)) }
                            }
                        }
                        @if refused > 0 {
                            rect.refused x=(x) y="100%" width=(width) height="5" transform="translate(0 3)" {
                                title { (time) ": " (counted(refused, "refusal")) }
                            }
                        }
                    }
                    @if let Some(limit) = drawn_limit {
                        @let y = share(100.0 - height(limit));
                        line.limit x1="0" x2="100%" y1=(y) y2=(y) {}
                    }
                    @if peak == 0 { text x="50%" y="78%" text-anchor="middle" { "No usage in the last 24 hours" } }
                    @for (x, anchor, label) in [("0", "start", "24 h ago"), ("50%", "middle", "12 h ago"), ("100%", "end", "now")] {
                        text x=(x) y="100%" dy="22" text-anchor=(anchor) { (label) }
                    }
                }
                figcaption {
                    span.key.bar { (self.meaning()) }
                    @if is_near(peak) { span.key.near { "At 90% or more" } }
                    @if day.iter().any(|period| period.totals[3] > 0) { span.key.refused { "Refusals" } }
                    @if let Some(limit) = limit {
                        span.key.limit {
                            "Limit " (self.short(limit)) @if drawn_limit.is_none() { ", far above this chart" }
                        }
                    }
                }
            }
        }
    }

    /// Every period of the last day, with blanks for those that had no usage.
    fn day(&self) -> Vec<Period> {
        let last = self.now / 1_000_000 / Period::SECONDS;
        let period = |number| {
            let start = number * Period::SECONDS;
            let found = self.periods.binary_search_by_key(&start, |period| period.start);
            found.map_or(Period { start, ..Period::default() }, |index| self.periods[index])
        };
        (last + 1 - BARS as i64..=last).map(period).collect()
    }

    /// What the limit's window held in each period.
    fn values(&self, day: &[Period]) -> Vec<u64> {
        let dimension = self.dimension as usize;
        let sum_of_last = |periods: usize, index: usize| {
            let summed = &day[(index + 1).saturating_sub(periods)..=index];
            summed.iter().fold(0, |sum: u64, period| sum.saturating_add(period.totals[dimension]))
        };
        let value = |index: usize| match self.limit.map(|(_, window)| window) {
            None => day[index].totals[dimension],
            Some(Window::Second) => day[index].peak_second[dimension],
            Some(Window::Minute) => day[index].peak_minute[dimension],
            Some(Window::Hour) => sum_of_last(4, index),
            Some(Window::Day) => sum_of_last(BARS, index),
        };
        (0..day.len()).map(value).collect()
    }

    fn meaning(&self) -> &'static str {
        match self.limit.map(|(_, window)| window) {
            None => "Total in each 15 minutes",
            Some(Window::Second) => "Busiest second",
            Some(Window::Minute) => "Busiest minute",
            Some(Window::Hour) => "Total of the hour before",
            Some(Window::Day) => "Running total",
        }
    }

    /// A round number above `highest` whose half is round too.
    fn top(&self, highest: u64) -> u64 {
        let base: u64 = if self.dimension == Dimension::Bytes { 1_024 } else { 1_000 };
        let unit = base.pow(highest.max(1).ilog(base));
        let step = unit.saturating_mul(10u64.pow((highest / unit).max(1).ilog10()));
        let tops =
            [1.2, 1.6, 2.0, 2.4, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0].map(|factor| (step as f64 * factor) as u64);
        tops.into_iter().find(|&top| top > highest && top % 2 == 0).unwrap_or(highest)
    }

    fn short(&self, value: u64) -> String {
        if self.dimension == Dimension::Bytes { bytes(value) } else { compact(value) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1_000 * Period::SECONDS;

    fn chart(periods: &[Period], limit: Option<(u64, Window)>) -> Chart<'_> {
        Chart { periods, dimension: Dimension::Requests, limit, now: NOW * 1_000_000 }
    }

    #[test]
    fn each_window_is_compared_with_what_it_would_have_counted() {
        let period = |ago, total| Period {
            start: NOW - ago * Period::SECONDS,
            totals: [total, 0, 0, 0],
            peak_second: [2, 0, 0],
            peak_minute: [7, 0, 0],
        };
        let periods = [period(96, 5_000), period(4, 100), period(3, 20), period(0, 10)];
        let latest = |window: Option<Window>| {
            let chart = chart(&periods, window.map(|window| (1, window)));
            chart.values(&chart.day())[BARS - 1]
        };
        assert_eq!(latest(None), 10);
        assert_eq!(
            Window::ALL.iter().map(|&window| latest(Some(window))).collect::<Vec<_>>(),
            [2, 7, 30, 130]
        );
    }

    #[test]
    fn the_axis_ends_on_a_round_number_for_any_usage() {
        let tops = [0, 1, 9, 100, 1_300, u64::MAX].map(|highest| chart(&[], None).top(highest));
        assert_eq!(tops, [2, 2, 10, 120, 1_600, u64::MAX]);
    }
}
