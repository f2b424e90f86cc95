//! Probes the type, size and groups of keys, which determine how each is read.

use super::replies::FieldMap;
use crate::line::ValueType;
use crate::server::{ServerConnection, build_command};
use crate::{Blob, Result, Selection};

/// The estimated reply size per pending entry, which Braid's `MEMORY USAGE` excludes.
const PENDING_ENTRY_BYTES: usize = 128;

pub struct KeyProbe {
    pub name: Blob,
    pub value_type: ValueType,
    pub size_bytes: usize,
    /// The consumer group names, sorted.
    pub groups: Vec<Blob>,
}

impl KeyProbe {
    /// Probes `names`, and counts the keys skipped for their type. Deleted keys are ignored.
    pub fn probe_keys(
        server: &mut ServerConnection,
        names: Vec<Blob>,
        selection: &Selection,
    ) -> Result<(Vec<Self>, u64)> {
        let mut type_replies =
            server.run_pipeline(&names.iter().map(|name| build_command("TYPE", name)).collect())?;
        let (mut probes, mut skipped_count) = (Vec::new(), 0);
        for name in names {
            let type_name: String =
                type_replies.parse_next().map_err(|error| error.with_key(None, &name))?;
            match ValueType::from_type_name(&type_name)
                .filter(|&value_type| selection.matches_type(value_type))
            {
                Some(value_type) => {
                    probes.push(Self { name, value_type, size_bytes: 0, groups: Vec::new() })
                }
                None => skipped_count += u64::from(type_name != "none"),
            }
        }
        let commands = probes.iter().flat_map(|Self { name, value_type, .. }| {
            let groups = (*value_type == ValueType::Stream)
                .then(|| build_command("XINFO", ("GROUPS", name)));
            [build_command("MEMORY", ("USAGE", name))].into_iter().chain(groups)
        });
        let mut replies = server.run_pipeline(&commands.collect())?;
        for probe in &mut probes {
            let mut parse_probe_replies = || {
                probe.size_bytes = replies.parse_next::<Option<usize>>()?.unwrap_or(0);
                if probe.value_type == ValueType::Stream {
                    probe.record_groups(replies.parse_next())
                } else {
                    Ok(())
                }
            };
            parse_probe_replies().map_err(|error| error.with_key(None, &probe.name))?;
        }
        Ok((probes, skipped_count))
    }

    pub fn has_pages(&self) -> bool {
        self.value_type != ValueType::String
    }

    fn record_groups(&mut self, groups: Result<Vec<FieldMap>>) -> Result<()> {
        let groups = match groups {
            // The key changed after `TYPE`, which the snapshot will detect.
            Err(error) if error.is_key_changed() => return Ok(()),
            groups => groups?,
        };
        for mut group in groups {
            self.groups.push(group.take_field("name")?);
            self.size_bytes += group.take_field::<usize>("pending")? * PENDING_ENTRY_BYTES;
        }
        Ok(())
    }
}
