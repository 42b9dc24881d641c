//! Warnings that storage is short, or holds devices back. They stand above every page.

use maud::{Markup, html};
use weirgate_gateway::{Health, Permission};

use super::format::bytes;
use super::widgets::{Tone, callout};
use crate::visit::Visit;

pub(super) fn warnings(visit: &Visit) -> Markup {
    let Visit { gateway, caller, project, .. } = visit;
    let is_over_cap = visit.may(Permission::ViewMetrics)
        && gateway.report(caller, project).is_ok_and(|report| report.is_over_storage_cap);
    html! {
        (of_disk(&gateway.health(), caller.is_owner()))
        @if is_over_cap {
            (callout(Tone::Bad, html! {
                strong { "This project has reached its cap on stored bytes." }
                " Its devices are not acknowledged until its backlog is consumed, or the owner "
                a href=(visit.link("/tenant/general")) { "raises the cap" } "."
            }))
        }
    }
}

/// The figures span all projects, so they are the owner's alone.
fn of_disk(health: &Health, is_owner: bool) -> Markup {
    let (tone, fault, cure) = if health.disk_is_failing {
        (
            Tone::Bad,
            "The gateway cannot write to its disk.",
            "Devices are not acknowledged. Its log has the cause.",
        )
    } else if health.disk_is_full {
        (
            Tone::Bad,
            "The disk is full.",
            "Devices are not acknowledged until telemetry is consumed or room is made.",
        )
    } else if health.disk_is_damaged {
        (Tone::Bad, "Some messages are damaged on disk.", "They stay in the backlog. Run weirgate check.")
    } else if health.disk_is_low {
        (Tone::Warn, "The disk is running short.", "Consume unread telemetry, or make room.")
    } else {
        return html! {};
    };
    let warning = html! {
        strong { (fault) } " " (cure)
        @if is_owner {
            " " (bytes(health.space.free)) " of " (bytes(health.space.total)) " is free."
            @if let Some((name, size)) = &health.largest_backlog {
                " The largest backlog is " code { (name) } ", with " (bytes(*size)) "."
            }
        }
    };
    callout(tone, warning)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_fault_is_shown_and_only_the_owner_learns_whose_backlog_it_is() {
        let largest_backlog = Some(("projects/other/subscriptions/slow".into(), 3 << 30));
        let low = Health { disk_is_low: true, largest_backlog, ..Health::default() };
        let full = Health { disk_is_full: true, ..low.clone() };
        let failing = Health { disk_is_failing: true, ..full.clone() };
        assert_eq!(of_disk(&Health::default(), true).0, "");
        for (health, fault) in [(low, "running short"), (full, "is full"), (failing, "cannot write")] {
            let [for_owner, for_others] = [true, false].map(|is_owner| of_disk(&health, is_owner).0);
            assert!(for_owner.contains(fault) && for_owner.contains("slow</code>, with 3 GB"), "{for_owner}");
            assert!(for_others.contains(fault) && !for_others.contains("slow"), "{for_others}");
        }
    }
}
