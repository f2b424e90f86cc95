//! Collects named samples, and compares them with a fixture file.

use std::collections::BTreeMap;
use std::fmt::{Debug, Write};
use std::path::Path;
use std::{env, fs};

use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserializer, Serialize};

const RECORD_ENV_VAR: &str = "BRAID_RECORD_GOLDEN";

/// Maps each sample's name to its encoding.
#[derive(Default)]
pub struct Fixture(BTreeMap<String, String>);

impl Fixture {
    pub fn add_line(&mut self, name: String, encoding: String) {
        assert!(!self.0.contains_key(&name), "two samples are named {name}");
        self.0.insert(name, encoding);
    }

    /// Removes a sample that only some builds have, and returns its encoding.
    #[cfg(feature = "next-version")]
    pub fn remove_line(&mut self, name: &str) -> String {
        self.0.remove(name).unwrap()
    }

    pub fn add_value<T>(&mut self, name: &str, value: &T)
    where
        T: Serialize + DeserializeOwned + PartialEq + Debug,
    {
        let bytes = postcard::to_vec(value).unwrap();
        assert_eq!(&postcard::from_bytes::<T>(&bytes).unwrap(), value, "{name} after decoding");
        self.add_line(name.to_owned(), encode_hex(&bytes));
    }

    /// Adds one sample of each variant of `T`. Fails if a variant has no sample.
    pub fn add_variants<T>(&mut self, samples: impl IntoIterator<Item = T>)
    where
        T: Serialize + DeserializeOwned + PartialEq + Debug,
    {
        let (type_name, variant_names) = get_enum_names::<T>();
        for sample in samples {
            let bytes = postcard::to_vec(&sample).unwrap();
            let (variant_index, _) = postcard::take_from_bytes::<u32>(&bytes).unwrap();
            let variant_name = variant_names[variant_index as usize];
            self.add_value(&format!("{type_name}::{variant_name}"), &sample);
        }
        for variant_name in variant_names {
            let name = format!("{type_name}::{variant_name}");
            assert!(self.0.contains_key(&name), "{name} has no sample");
        }
    }

    /// Fails on every missing, changed or extra line, unless `RECORD_ENV_VAR` is set.
    pub fn assert_matches_file(self, file_name: &str) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/keyspace/golden/fixtures")
            .join(file_name);
        if env::var_os(RECORD_ENV_VAR).is_some() {
            let lines = self.0.iter().map(|(name, encoding)| format!("{name} {encoding}\n"));
            fs::write(&path, lines.collect::<String>()).unwrap();
        }
        let text = fs::read_to_string(&path).unwrap();
        let mut recorded: BTreeMap<&str, &str> =
            text.lines().map(|line| line.split_once(' ').unwrap()).collect();
        let mut differences = Vec::new();
        for (name, actual) in &self.0 {
            match recorded.remove(name.as_str()) {
                Some(expected) if expected == actual => {}
                Some(expected) => {
                    differences.push(format!("{name}: expected {expected}, got {actual}"))
                }
                None => differences.push(format!("{name}: not recorded")),
            }
        }
        differences
            .extend(recorded.keys().map(|name| format!("{name}: recorded, but has no sample")));
        assert!(
            differences.is_empty(),
            "{file_name} differs; set {RECORD_ENV_VAR}=1 to record an addition:\n{}",
            differences.join("\n")
        );
    }
}

pub fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut hex, byte| {
        write!(hex, "{byte:02x}").unwrap();
        hex
    })
}

/// The name of an enum, and the names of its variants in encoding order.
type EnumNames = (&'static str, &'static [&'static str]);

fn get_enum_names<T: DeserializeOwned>() -> EnumNames {
    let mut names = None;
    assert!(T::deserialize(EnumNameProbe(&mut names)).is_err());
    names.unwrap_or_else(|| panic!("{} is not an enum", std::any::type_name::<T>()))
}

/// Captures the names that a derived `Deserialize` passes to its deserializer.
struct EnumNameProbe<'a>(&'a mut Option<EnumNames>);

impl<'de> Deserializer<'de> for EnumNameProbe<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("the probe has no data"))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = Some((name, variants));
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

#[test]
#[should_panic(expected = "End::Back has no sample")]
fn variant_without_sample_fails() {
    Fixture::default().add_variants([braid_protocol::command::End::Front]);
}

#[test]
fn changed_missing_and_extra_lines_fail() {
    if env::var_os(RECORD_ENV_VAR).is_some() {
        return;
    }
    let mut fixture = Fixture::default();
    fixture.add_line("Action::Tick".into(), "ff".into());
    fixture.add_line("Action::Unknown".into(), "ff".into());
    let panic = std::panic::catch_unwind(|| fixture.assert_matches_file("log.txt")).unwrap_err();
    let message = panic.downcast::<String>().unwrap();
    for expected in [
        "Action::Tick: expected 05, got ff",
        "Action::Unknown: not recorded",
        "Action::OpenSession: recorded, but has no sample",
    ] {
        assert!(message.contains(expected), "{expected:?} is not in {message:?}");
    }
}
