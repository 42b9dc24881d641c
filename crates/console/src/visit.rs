//! What every page and form is given, and what a form gives back.

use std::sync::Arc;

use hyper::http::request::Parts;
use maud::{Markup, Render, html};
use weirgate_gateway::registry::UnixMicros;
use weirgate_gateway::{Caller, Gateway, Paging, Permission};

use crate::fields::Fields;
use crate::ui::links::{link, with_query};
use crate::ui::widgets::{Tone, callout};
use crate::{Console, Site};

pub(crate) const PAGE_SIZE: usize = 50;

pub(crate) struct Visit {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) site: Arc<Site>,
    pub(crate) caller: Caller,
    /// The one in the path, or else the caller's first. Empty on an empty installation.
    pub(crate) project: String,
    pub(crate) query: Fields,
    pub(crate) now: UnixMicros,
    path: String,
}

pub(crate) enum Done {
    /// Go to `next`, or load the same page again, and say so there.
    Changed { notice: Markup, next: Option<String> },
    /// Stay, and show this under the form.
    Answer(Markup),
}

impl Visit {
    pub(crate) fn new(console: &Console, head: &Parts, caller: Caller, project: Option<String>) -> Self {
        let gateway = console.gateway.clone();
        Self {
            project: project.or_else(|| gateway.projects(&caller).into_iter().next()).unwrap_or_default(),
            query: Fields::of_query(head),
            now: gateway.clock.now().unix,
            path: head.uri.path().to_owned(),
            site: console.site.clone(),
            gateway,
            caller,
        }
    }

    pub(crate) fn may(&self, permission: Permission) -> bool {
        self.caller.may(permission, &self.project)
    }

    pub(crate) fn may_in(&self, permission: Permission, registry: &str) -> bool {
        self.gateway.may_in_registry(&self.caller, permission, registry)
    }

    /// The resource name of the project, followed by `rest`.
    pub(crate) fn name(&self, rest: &str) -> String {
        format!("projects/{}{rest}", self.project)
    }

    /// The link to a page of the project.
    pub(crate) fn link(&self, rest: &str) -> String {
        link(&self.name(rest))
    }

    /// This page, with some of its query changed. An empty value takes a field out.
    pub(crate) fn link_with(&self, changes: &[(&str, &str)]) -> String {
        let kept = self.query.pairs().filter(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
        with_query(&self.path, &kept.chain(changes.iter().copied()).collect::<Vec<_>>())
    }

    pub(crate) fn paging(&self) -> Paging {
        Paging { after: self.query.text("after").to_owned(), size: PAGE_SIZE }
    }
}

impl Done {
    pub(crate) fn saying(notice: impl Render) -> Self {
        Self::Changed { notice: callout(Tone::Good, html! { (notice) }), next: None }
    }

    pub(crate) fn going_to(next: String, notice: impl Render) -> Self {
        Self::Changed { notice: callout(Tone::Good, html! { (notice) }), next: Some(next) }
    }
}
