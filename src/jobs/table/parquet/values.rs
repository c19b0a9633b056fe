//! Parquet's values as cells, for prompts and for the other formats.

use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp, civil};
use parquet::basic::{LogicalType, TimeUnit};
use parquet::record::Field;
use parquet::schema::types::Type;

use crate::table::Cell;
use queuellm_base::show::hex;

/// `field` is the value's part of the schema, which alone knows a time's unit and zone.
pub fn cell(value: &Field, field: &Type) -> Cell {
    let logical = field.get_basic_info().logical_type_ref();
    let nanos = |count: i64, unit: i128| i128::from(count) * unit;
    match (value, logical) {
        (Field::Null, _) => Cell::Null,
        (&Field::Bool(value), _) => Cell::Bool(value),
        (Field::Str(text), _) => Cell::Text(text.clone()),
        (Field::Bytes(bytes), Some(LogicalType::Uuid)) if bytes.len() == 16 => {
            Cell::Text([0..4, 4..6, 6..8, 8..10, 10..16].map(|it| hex(&bytes.data()[it])).join("-"))
        }
        (Field::Bytes(bytes), _) => {
            Cell::Text(bytes.as_utf8().map_or_else(|_| hex(bytes.data()), str::to_owned))
        }
        (Field::Float16(value), _) => float(format!("{:?}", value.to_f32())),
        (Field::Float(value), _) => float(format!("{value:?}")),
        (Field::Double(value), _) => float(format!("{value:?}")),
        (Field::Decimal(_), _) => Cell::number(value.to_string().trim_end_matches('.')),
        (Field::Date(_), _) => Cell::Text(value.to_string()),
        (&Field::TimestampMillis(count), _) => moment(nanos(count, 1_000_000), logical),
        (&Field::TimestampMicros(count), _) => moment(nanos(count, 1000), logical),
        (&Field::Long(count), Some(LogicalType::Timestamp(it))) if it.unit == TimeUnit::NANOS => {
            moment(count.into(), logical)
        }
        (&Field::TimeMillis(count), _) => time(SignedDuration::from_millis(count.into())),
        (&Field::TimeMicros(count), _) => time(SignedDuration::from_micros(count)),
        (&Field::Long(count), Some(LogicalType::Time(_))) => {
            time(SignedDuration::from_nanos(count))
        }
        (Field::Group(row), _) => {
            let members = row.get_column_iter().enumerate();
            object(members.map(|(at, (name, value))| (name.clone(), cell(value, child(field, at)))))
        }
        (Field::ListInternal(list), _) => {
            let repeated = child(field, 0);
            let is_wrapped = repeated.is_group() && repeated.get_fields().len() == 1;
            let element = if is_wrapped { child(repeated, 0) } else { repeated };
            let entries = list.elements().iter().map(|value| cell(value, element).to_json());
            Cell::Json(format!("[{}]", Vec::from_iter(entries).join(",")))
        }
        (Field::MapInternal(map), _) => {
            let [key_field, value_field] = [0, 1].map(|at| child(child(field, 0), at));
            object(map.entries().iter().map(|(key, value)| {
                (cell(key, key_field).text().to_owned(), cell(value, value_field))
            }))
        }
        (integer, _) => Cell::number(integer),
    }
}

/// The field itself, where an older writer has left a level out.
fn child(field: &Type, index: usize) -> &Type {
    field.is_group().then(|| field.get_fields().get(index)).flatten().map_or(field, |child| child)
}

fn object(members: impl Iterator<Item = (String, Cell)>) -> Cell {
    let members =
        members.map(|(name, cell)| format!("{}:{}", Cell::Text(name).to_json(), cell.to_json()));
    Cell::Json(format!("{{{}}}", Vec::from_iter(members).join(",")))
}

/// To a data frame, NaN is a missing value. JSON has no infinity.
fn float(spelled: String) -> Cell {
    match spelled.as_str() {
        "NaN" => Cell::Null,
        "inf" | "-inf" => Cell::Text(spelled),
        _ => Cell::Number(spelled),
    }
}

/// As pandas writes it to CSV.
fn moment(nanos: i128, logical: Option<&LogicalType>) -> Cell {
    let Ok(moment) = Timestamp::from_nanosecond(nanos) else { return Cell::number(nanos) };
    let has_zone = matches!(logical, Some(LogicalType::Timestamp(it)) if it.is_adjusted_to_u_t_c);
    let (civil, zone) = (Offset::UTC.to_datetime(moment), if has_zone { "+00:00" } else { "" });
    Cell::Text(format!("{} {}{zone}", civil.date(), civil.time()))
}

fn time(since_midnight: SignedDuration) -> Cell {
    Cell::Text(civil::Time::midnight().wrapping_add(since_midnight).to_string())
}
