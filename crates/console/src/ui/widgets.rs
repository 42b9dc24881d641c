//! Headings, tabs, cards, tables and the small signs inside them.

use maud::{Markup, Render, html};

use super::icons::{self, Icon};
use crate::visit::Visit;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tone {
    Plain,
    Good,
    /// Over, or close to, a quota.
    Warn,
    Bad,
    /// Refused by policy.
    Policy,
}

impl Render for Tone {
    fn render_to(&self, class: &mut String) {
        class.push_str(["plain", "good", "warn", "bad", "policy"][*self as usize]);
    }
}

/// `trail` holds the pages above this one, each with its link.
pub(crate) fn heading(trail: &[(&str, String)], title: &str, about: impl Render, actions: Markup) -> Markup {
    html! {
        header.heading {
            div {
                @if !trail.is_empty() {
                    nav.trail aria-label="Breadcrumb" { @for (label, link) in trail { a href=(link) { (label) } } }
                }
                h1 { (title) }
                div.about { (about) }
            }
            div.actions { (actions) }
        }
    }
}

/// Each tab is the last part of its path under `base`, and its label.
pub(crate) fn tabs(base: &str, tabs: &[(&str, &str)], current: &str) -> Markup {
    let link = |tab: &str| if tab.is_empty() { base.to_owned() } else { format!("{base}/{tab}") };
    switch("tabs", tabs, current, link)
}

/// Links that set one field of this page's query. The first value is the empty one.
pub(crate) fn choices(visit: &Visit, field: &str, values: &[(&str, &str)]) -> Markup {
    switch("choices", values, visit.query.text(field), |value| {
        visit.link_with(&[(field, value), ("after", "")])
    })
}

pub(crate) fn switch(
    class: &str,
    values: &[(&str, &str)],
    current: &str,
    link: impl Fn(&str) -> String,
) -> Markup {
    html! {
        nav.(class) {
            @for (value, label) in values {
                a href=(link(value)) aria-current=[(*value == current).then_some("page")] { (label) }
            }
        }
    }
}

pub(crate) fn card(title: impl Render, aside: impl Render, body: Markup) -> Markup {
    html! {
        section.card {
            header { h2 { (title) } div.aside { (aside) } }
            (body)
        }
    }
}

/// The script keeps what is inside up to date.
pub(crate) fn live(id: &str, content: Markup) -> Markup {
    html! { div.stack id=(id) data-live { (content) } }
}

pub(crate) fn empty(icon: Icon, title: &str, text: impl Render) -> Markup {
    html! { div.empty { (icon) strong { (title) } p { (text) } } }
}

/// A table, or `otherwise` if it would have no rows.
pub(crate) fn table(head: Markup, rows: Markup, otherwise: Markup) -> Markup {
    if rows.0.is_empty() {
        return otherwise;
    }
    html! { div.scroll { table { thead { tr { (head) } } tbody { (rows) } } } }
}

/// `next` is what the next page comes after, if there is one.
pub(crate) fn pager(visit: &Visit, next: Option<&str>) -> Markup {
    let is_first = visit.query.optional("after").is_none();
    html! {
        @if !is_first || next.is_some() {
            nav.pager aria-label="Pages" {
                @if !is_first { a.button href=(visit.link_with(&[("after", "")])) { "First page" } }
                @if let Some(next) = next { a.button href=(visit.link_with(&[("after", next)])) { "Next page" } }
            }
        }
    }
}

pub(crate) fn badge(tone: Tone, text: &str) -> Markup {
    html! { span.badge.(tone) { (text) } }
}

pub(crate) fn callout(tone: Tone, content: Markup) -> Markup {
    let icon = match tone {
        Tone::Plain => icons::INFO,
        Tone::Good => icons::CHECK,
        Tone::Warn | Tone::Bad | Tone::Policy => icons::WARNING,
    };
    html! { div.callout.(tone) role=(if tone == Tone::Bad { "alert" } else { "status" }) { (icon) div { (content) } } }
}

pub(crate) fn stat(label: &str, value: &str, detail: impl Render) -> Markup {
    html! { div.card.stat { span { (label) } strong { (value) } small { (detail) } } }
}

/// From 0 to 100. Nothing fits under a limit of zero, so that is full.
pub(crate) fn percent(used: u64, limit: u64) -> f64 {
    if limit == 0 { 100.0 } else { (used as f64 * 100.0 / limit as f64).min(100.0) }
}

pub(crate) fn meter(used: u64, limit: u64) -> Markup {
    let full = percent(used, limit);
    let tone = match full {
        ..75.0 => Tone::Good,
        ..95.0 => Tone::Warn,
        _ => Tone::Bad,
    };
    html! { progress.(tone) max="100" value=(format!("{full:.1}")) aria-label="Share of the limit in use" {} }
}

/// A name or an id, which may break after a slash or an underscore.
pub(crate) fn identifier(text: &str) -> Markup {
    html! { code { @for part in text.split_inclusive(['/', '_']) { (part) wbr; } } }
}

/// Text to be copied.
pub(crate) fn snippet(text: &str) -> Markup {
    html! { div.snippet { pre { (text) } button.small type="button" data-copy { "Copy" } } }
}

pub(crate) fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, Markup)>) -> Markup {
    html! { dl.facts { @for (name, value) in facts { dt { (name) } dd { (value) } } } }
}
