//! Parquet, as the Hub keeps data sets.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use parquet::file::reader::SerializedFileReader;
use parquet::record::{Field, reader::RowIter};
use serde_json::Value;

use super::{Record, Take};

pub fn read(path: &Path, bytes: Vec<u8>, take: Take) -> Result<()> {
    let damaged = || format!("{} is damaged or not a Parquet file; fetch or export it again", path.display());
    let file = guarded(|| {
        Ok(RowIter::from_file_into(Box::new(SerializedFileReader::new(bytes::Bytes::from(bytes))?)))
    });
    let mut rows = file.with_context(damaged)?;
    while let Some(Value::Object(fields)) =
        guarded(|| Ok(rows.next().transpose()?.map(|row| value(&Field::Group(row))))).with_context(damaged)?
    {
        if !take(Record { fields, ..Record::default() })? {
            break;
        }
    }
    Ok(())
}

/// The library would give bytes in base 64, and 0.1 in 32 bits as 0.10000000149.
fn value(field: &Field) -> Value {
    match field {
        Field::Group(row) => {
            row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
        }
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::Bytes(bytes) => bytes.as_utf8().map_or(Value::Null, Into::into),
        Field::Float(number) => number.to_string().parse().unwrap_or_default(),
        other => other.to_json_value(),
    }
}

/// The library panics on some damage, and on some types of column.
fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| ()));
    let result = catch_unwind(AssertUnwindSafe(read));
    std::panic::set_hook(hook);
    result.unwrap_or_else(|panic| {
        Err(anyhow!("{}", panic.downcast_ref::<String>().map_or("it cannot be decoded", String::as_str)))
    })
}
