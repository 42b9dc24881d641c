//! Forms and their fields. A form is posted to its own page, and names what it does.

use std::fmt::Display;

use maud::{Markup, Render, html};

use super::format::Payload;
use super::icons;

pub(crate) struct Form<'a> {
    operation: &'a str,
    submit: &'a str,
    target: Option<String>,
    class: &'a str,
}

impl<'a> Form<'a> {
    /// `submit` is the label of its button.
    pub(crate) fn new(operation: &'a str, submit: &'a str) -> Self {
        Self { operation, submit, target: None, class: "primary" }
    }

    /// Which of the page's things it acts on.
    pub(crate) fn on(self, target: impl Display) -> Self {
        Self { target: Some(target.to_string()), ..self }
    }

    pub(crate) fn dangerous(self) -> Self {
        Self { class: "danger", ..self }
    }

    pub(crate) fn plain(self) -> Self {
        Self { class: "", ..self }
    }

    pub(crate) fn inline(&self, fields: Markup) -> Markup {
        self.with_buttons(fields, html! {})
    }

    /// In a dialog, behind a button that says `opener`.
    pub(crate) fn dialog(&self, opener: &str, title: &str, fields: Markup) -> Markup {
        self.behind(html! { button type="button" data-opens { (opener) } }, title, fields)
    }

    /// In a dialog, behind the main button of the page.
    pub(crate) fn main_dialog(&self, title: &str, fields: Markup) -> Markup {
        self.behind(html! { button.primary type="button" data-opens { (self.submit) } }, title, fields)
    }

    /// Asks before it does something that cannot be undone.
    pub(crate) fn confirm(self, question: &str, consequence: &str) -> Markup {
        let opener = self.submit;
        self.dangerous().dialog(opener, question, html! { p { (consequence) } })
    }

    fn behind(&self, opener: Markup, title: &str, fields: Markup) -> Markup {
        html! {
            (opener)
            dialog aria-label=(title) {
                h2 { (title) }
                (self.with_buttons(fields, html! { button type="button" data-closes { "Cancel" } }))
            }
        }
    }

    fn with_buttons(&self, fields: Markup, others: Markup) -> Markup {
        html! {
            form method="post" data-operation=(self.operation) {
                input type="hidden" name="operation" value=(self.operation);
                @if let Some(target) = &self.target { input type="hidden" name="target" value=(target); }
                (fields)
                div.buttons { (others) button.(self.class) type="submit" { (self.submit) } }
                output {}
            }
        }
    }
}

/// A control with its label, and a hint under it.
pub(crate) fn field(label: &str, hint: impl Render, control: Markup) -> Markup {
    html! { label.field { span { (label) } (control) small { (hint) } } }
}

pub(crate) fn required_text(name: &str, value: &str) -> Markup {
    html! { input name=(name) value=(value) required autocomplete="off" autocapitalize="off" spellcheck="false"; }
}

pub(crate) fn optional_text(name: &str, value: &str, placeholder: &str) -> Markup {
    html! { input name=(name) value=(value) placeholder=(placeholder) autocapitalize="off" spellcheck="false"; }
}

pub(crate) fn number(name: &str, value: Option<u64>) -> Markup {
    html! { input name=(name) value=[value] type="number" min="0" required; }
}

pub(crate) fn text_area(name: &str, value: &str, placeholder: &str) -> Markup {
    // A parser drops the first line break, so the value's own must come second.
    html! { textarea name=(name) rows="5" placeholder=(placeholder) autocapitalize="off" spellcheck="false" { "\n" (value) } }
}

/// Each option is its value and its label.
pub(crate) fn select<'a>(
    name: &str,
    options: impl IntoIterator<Item = (&'a str, &'a str)>,
    chosen: &str,
) -> Markup {
    html! {
        select name=(name) {
            @for (value, label) in options { option value=(value) selected[value == chosen] { (label) } }
        }
    }
}

pub(crate) fn checkbox(name: &str, label: &str, is_checked: bool) -> Markup {
    html! { label.check { input type="checkbox" name=(name) checked[is_checked]; (label) } }
}

/// Bytes for a device, as text or in base64.
pub(crate) fn payload_fields(label: &str, data: &[u8]) -> Markup {
    let payload = Payload::of(data, usize::MAX);
    let encoding = if payload.is_base64 { "base64" } else { "text" };
    html! {
        (field(label, "", text_area("data", &payload.text, "")))
        (field("Written as", "", select("encoding", [("text", "Text"), ("base64", "Base64")], encoding)))
    }
}

pub(crate) fn public_key_field(hint: &str) -> Markup {
    field("Public key or certificate", hint, text_area("key", "", "-----BEGIN PUBLIC KEY-----"))
}

/// A box that opens `action` with its text as the query's field `name`.
pub(crate) fn search(action: &str, name: &str, value: &str, label: &str) -> Markup {
    html! {
        form.search role="search" action=(action) {
            (icons::SEARCH)
            input type="search" name=(name) value=(value) placeholder=(label) aria-label=(label)
                autocapitalize="off" spellcheck="false";
        }
    }
}
