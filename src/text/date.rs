//! The date that a chat template shows. It is part of a request, so no answer depends on the clock.

use jiff::Timestamp;
pub use jiff::civil::Date;
use jiff::tz::Offset;

/// What [`parse`] takes, for messages.
pub const A_DATE: &str = "a date such as 2026-01-31";

/// In UTC, so that machines in different zones agree.
pub fn today() -> Date {
    Offset::UTC.to_datetime(Timestamp::now()).date()
}

pub fn parse(text: &str) -> Option<Date> {
    Date::strptime("%Y-%m-%d", text).ok().filter(|date| date.year() >= 1000)
}
