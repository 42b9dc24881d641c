//! Something that is wrong with a file.

use std::fmt;

use crate::embedded::segment;

const FOLDER: &str = "topics/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// Within the data folder.
    pub file: String,
    pub severity: Severity,
    /// Continues the sentence that the file's name begins, and says what can be saved.
    pub problem: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The trace of a write that a crash cut short before anything in it was acknowledged.
    Interrupted,
    /// Damage that costs nothing which anyone still waits for. A start repairs it.
    Recoverable,
    /// Something that was acknowledged may be gone. No gateway starts until the operator has decided.
    Loss,
}

impl Finding {
    pub fn new(file: impl Into<String>, severity: Severity, problem: impl Into<String>) -> Self {
        Self { file: file.into(), severity, problem: problem.into() }
    }

    pub(super) fn in_topics(name: &str, severity: Severity, problem: impl Into<String>) -> Self {
        Self::new(format!("{FOLDER}{name}"), severity, problem)
    }

    /// The topic and first number, if the file is a segment.
    pub(super) fn segment(&self) -> Option<(u32, u64)> {
        segment::parse_file_name(self.file.strip_prefix(FOLDER)?)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.file, self.problem)
    }
}
