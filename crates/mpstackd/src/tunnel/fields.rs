//! Type-length-value fields: one byte of type, a 16-bit length and the value.

pub(super) fn field(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind][..], &(value.len() as u16).to_be_bytes(), value].concat()
}

/// The values of the fields of one kind. `None` if a field is truncated.
pub(super) fn values(mut record: &[u8], wanted: u8) -> Option<Vec<&[u8]>> {
    let mut values = Vec::new();
    while !record.is_empty() {
        let (&[kind, high, low], rest) = record.split_first_chunk()?;
        let value;
        (value, record) = rest.split_at_checked(u16::from_be_bytes([high, low]).into())?;
        values.extend((kind == wanted).then_some(value));
    }
    Some(values)
}
