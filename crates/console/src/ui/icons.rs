//! Line icons on a grid of 24. Each stands beside words, so screen readers skip it.

use maud::{Markup, Render, html};

#[derive(Clone, Copy)]
pub(crate) struct Icon(&'static str);

pub(crate) const OVERVIEW: Icon = Icon("M4 4h6v8H4zM14 4h6v4h-6zM14 12h6v8h-6zM4 16h6v4H4z");
pub(crate) const DEVICE: Icon =
    Icon("M6 6h12v12H6zM10 10h4v4h-4zM9 3v3M15 3v3M9 18v3M15 18v3M3 9h3M3 15h3M18 9h3M18 15h3");
pub(crate) const AGENT: Icon = Icon("M4 8h14l-3-3M18 8l-3 3M20 16H6l3-3M6 16l3 3");
pub(crate) const ACTIVITY: Icon = Icon("M3 12h4l3-7 4 14 3-7h4");
pub(crate) const QUEUE: Icon = Icon("M12 4l9 4-9 4-9-4zM3 12l9 4 9-4M3 16l9 4 9-4");
pub(crate) const GAUGE: Icon = Icon("M5 19a9 9 0 1 1 14 0M12 14l4-5");
pub(crate) const KEY: Icon = Icon("M4 16a4 4 0 1 0 8 0 4 4 0 0 0-8 0M11 13l9-9M16 8l3 3");
pub(crate) const SEARCH: Icon = Icon("M4 11a7 7 0 1 0 14 0 7 7 0 0 0-14 0M16 16l4 4");
pub(crate) const CHECK: Icon = Icon("M5 13l4 4L19 7");
pub(crate) const CROSS: Icon = Icon("M6 6l12 12M18 6L6 18");
pub(crate) const WARNING: Icon = Icon("M12 4l9 16H3zM12 10v4M12 17v.1");
pub(crate) const INFO: Icon = Icon("M3 12a9 9 0 1 0 18 0 9 9 0 0 0-18 0M12 11v5M12 8v.1");
pub(crate) const THEME: Icon = Icon("M20 14A8 8 0 1 1 10 4a6.5 6.5 0 0 0 10 10z");
pub(crate) const LEAVE: Icon = Icon("M10 4H5v16h5M10 12h10l-4-4M20 12l-4 4");
pub(crate) const CHOOSE: Icon = Icon("M8 9l4-4 4 4M8 15l4 4 4-4");

impl Render for Icon {
    fn render(&self) -> Markup {
        html! { svg.icon viewBox="0 0 24 24" aria-hidden="true" { path d=(self.0) {} } }
    }
}
