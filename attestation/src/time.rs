//! Times, as RFC 3339 writes them.

use core::time::Duration;

use serde::de::{self, Deserialize, Deserializer};
use toml::value::{Datetime, Offset};
use x509_cert::der::DateTime;
use x509_cert::time::Time;

use crate::error::{Result, escaped, unreadable};
use crate::platform::*;

/// Reads an RFC 3339 time. A date alone means its midnight in UTC.
pub fn parse_time(text: &str) -> Result<SystemTime> {
    let wrong = |why: &str| {
        unreadable!("found '{}', {why}; wanted a time like 2026-03-01T12:00:00Z", escaped(text))
    };
    let parsed: Datetime = text.trim().parse().map_err(|_| wrong("which is not RFC 3339"))?;
    let date = parsed.date.ok_or_else(|| wrong("which has no date"))?;
    let east = match (parsed.time, parsed.offset) {
        (Some(_), None) => return Err(wrong("which has no time zone")),
        (_, Some(Offset::Custom { minutes })) => i64::from(minutes) * 60,
        _ => 0,
    };
    let (hour, minute, second) =
        parsed.time.map_or((0, 0, 0), |t| (t.hour, t.minute, t.second.unwrap_or(0).min(59)));
    DateTime::new(date.year, date.month, date.day, hour, minute, second)
        .ok()
        .and_then(|local| local.unix_duration().as_secs().checked_add_signed(-east))
        .map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
        .ok_or_else(|| wrong("which is before 1970"))
}

pub(crate) fn show(time: SystemTime) -> String {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).ok();
    let time = since.and_then(|since| DateTime::from_unix_duration(since).ok());
    time.map_or("a time out of range".into(), |time| time.to_string())
}

pub(crate) fn show_day(time: SystemTime) -> String {
    show(time).split('T').take(1).collect()
}

pub(crate) fn of_x509(time: Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + time.to_unix_duration()
}

/// A TOML date or time, quoted or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Day(pub SystemTime);

impl<'de> Deserialize<'de> for Day {
    fn deserialize<D: Deserializer<'de>>(source: D) -> core::result::Result<Self, D::Error> {
        let text = match toml::Value::deserialize(source)? {
            toml::Value::Datetime(date) => date.to_string(),
            toml::Value::String(text) => text,
            _ => return Err(de::Error::custom("wanted a date like 2027-01-02")),
        };
        parse_time(&text).map(Self).map_err(de::Error::custom)
    }
}
