//! An optional trailing field, which lets a stored type grow without a new format.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An optional last field of a row. It is omitted from the encoding if it has its default value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extra<T>(pub T);

impl<T> Deref for Extra<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Extra<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Serialize + Default + PartialEq> Serialize for Extra<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0 == T::default() {
            serializer.serialize_unit()
        } else {
            (1_u8, &self.0).serialize(serializer)
        }
    }
}

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Extra<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ExtraVisitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de> + Default> Visitor<'de> for ExtraVisitor<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("the end of a row")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<T, A::Error> {
                // Reading one byte fails only at the end of the row.
                if sequence.next_element::<u8>().is_err() {
                    return Ok(T::default());
                }
                sequence.next_element()?.ok_or_else(|| A::Error::invalid_length(1, &self))
            }
        }

        deserializer.deserialize_tuple(2, ExtraVisitor(PhantomData)).map(Self)
    }
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extra_field_defaults_when_absent_and_fails_when_truncated() {
        type Row = (u8, Extra<u64>);
        assert_eq!(postcard::to_vec::<Row>(&(7, Extra(0))).unwrap(), [7]);
        assert_eq!(postcard::from_bytes::<Row>(&[7]), Ok((7, Extra(0))));
        let row = postcard::to_vec::<Row>(&(7, Extra(1000))).unwrap();
        assert_eq!(postcard::from_bytes::<Row>(&row), Ok((7, Extra(1000))));
        assert!(postcard::from_bytes::<Row>(&row[..row.len() - 1]).is_err());
    }
}
