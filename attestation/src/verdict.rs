//! What a verification found, check by check.

use core::fmt;

use serde::Serialize;

use crate::platform::*;
use crate::{Claims, Error, Hex};

/// The version of what [`to_json`] writes.
const JSON_VERSION: u32 = 1;

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// The condition holds.
    Passed,
    /// It does not.
    Failed,
    /// The policy or the files gave nothing to compare with.
    NotChecked,
    /// It does not hold, and the policy accepts the risk.
    Waived,
}

/// One condition. Its name is stable; its texts are for people.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// For a condition of the policy, its key.
    pub name: &'static str,
    /// For a check named `advisory`: which.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advisory: Option<String>,
    /// How it came out.
    pub outcome: Outcome,
    /// What the input holds.
    pub found: String,
    /// What it was compared with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wanted: Option<String>,
    /// What to do about a failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
}

impl Check {
    pub(crate) fn new(
        name: &'static str,
        holds: bool,
        found: impl ToString,
        wanted: impl ToString,
    ) -> Self {
        let outcome = if holds { Outcome::Passed } else { Outcome::Failed };
        Self { outcome, wanted: Some(wanted.to_string()), ..Self::skipped(name, found) }
    }

    pub(crate) fn failed(name: &'static str, found: impl ToString, wanted: impl ToString) -> Self {
        Self::new(name, false, found, wanted)
    }

    pub(crate) fn skipped(name: &'static str, found: impl ToString) -> Self {
        let found = found.to_string();
        Self {
            name,
            advisory: None,
            outcome: Outcome::NotChecked,
            found,
            wanted: None,
            advice: None,
        }
    }

    /// Adds advice, if the check failed.
    pub(crate) fn advise(mut self, advice: impl ToString) -> Self {
        if self.is_failure() {
            self.advice = Some(advice.to_string());
        }
        self
    }

    pub(crate) fn is_failure(&self) -> bool {
        self.outcome == Outcome::Failed
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: found {}", self.name, self.found)?;
        if let Some(wanted) = &self.wanted {
            write!(f, ", wanted {wanted}")?;
        }
        self.advice.iter().try_for_each(|advice| write!(f, ". {advice}"))
    }
}

/// The result of a verification: in `Ok` if no check failed, else in [`crate::Error::Refused`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Every check, in the order of the chain of trust.
    pub checks: Vec<Check>,
    /// What the input says. It is missing only from the refusal of an unknown format.
    pub claims: Option<Claims>,
    /// The date of the verifier's table of advisories, like `2027-01-02`.
    pub advisories_date: String,
    /// What the verdict rests on, if a chain was found.
    #[serde(skip)]
    pub collateral: Option<Collateral>,
}

/// The chain and the revocation list of a verdict.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Collateral {
    /// When the oldest of them was issued.
    pub earliest_issue: SystemTime,
    /// When the newest was.
    pub latest_issue: SystemTime,
    /// When the first of them lapses.
    pub earliest_expiry: SystemTime,
    /// The number of the root's list, if one was checked.
    pub list_number: Option<u32>,
    /// The SHA-384 of the root's key.
    pub root_key_sha384: Hex<48>,
    /// The chip that a VCEK names, also when the report masks it.
    pub hardware_id: Option<Vec<u8>>,
    /// The last day by which no advisory had been published that this platform fails.
    pub clear_until: SystemTime,
}

impl Verdict {
    /// One that has nothing but these checks yet.
    pub(crate) fn of(checks: Vec<Check>) -> Self {
        Self { checks, claims: None, advisories_date: String::new(), collateral: None }
    }

    /// `Ok` if no check failed.
    pub(crate) fn conclude(self) -> Result<Self, Error> {
        if self.failures().next().is_none() { Ok(self) } else { Err(Error::Refused(self.into())) }
    }

    /// The checks that failed.
    pub fn failures(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| check.is_failure())
    }

    /// The names of the advisories that came out so.
    pub fn advisories(&self, outcome: Outcome) -> impl Iterator<Item = &str> {
        let checks = self.checks.iter().filter(move |check| check.outcome == outcome);
        checks.filter_map(|check| check.advisory.as_deref())
    }

    /// Whether advisories are all that fails.
    pub fn is_only_outdated(&self) -> bool {
        self.failures().next().is_some() && self.failures().all(|check| check.advisory.is_some())
    }
}

/// The result of a verification as `nsgx verify --json` prints it.
pub fn to_json(result: &Result<Verdict, Error>) -> String {
    #[derive(Serialize)]
    struct Advisories<'a> {
        date: &'a str,
        failed: Vec<&'a str>,
        waived: Vec<&'a str>,
        not_checked: Vec<&'a str>,
    }

    #[derive(Serialize)]
    struct Whole<'a> {
        version: u32,
        verdict: &'a str,
        trusted: bool,
        error: Option<String>,
        advisories: Option<Advisories<'a>>,
        checks: &'a [Check],
        claims: Option<&'a Claims>,
    }

    let (word, verdict) = match result {
        Ok(verdict) => ("trusted", Some(verdict)),
        Err(Error::Refused(verdict)) => ("refused", Some(&**verdict)),
        Err(Error::Unavailable(_)) => ("unavailable", None),
        Err(_) => ("unreadable", None),
    };
    let whole = Whole {
        version: JSON_VERSION,
        verdict: word,
        trusted: result.is_ok(),
        error: result.as_ref().err().map(Error::to_string),
        advisories: verdict.map(|verdict| Advisories {
            date: &verdict.advisories_date,
            failed: verdict.advisories(Outcome::Failed).collect(),
            waived: verdict.advisories(Outcome::Waived).collect(),
            not_checked: verdict.advisories(Outcome::NotChecked).collect(),
        }),
        checks: verdict.map_or(&[], |verdict| &verdict.checks),
        claims: verdict.and_then(|verdict| verdict.claims.as_ref()),
    };
    serde_json::to_string_pretty(&whole).expect("its keys are strings")
}
