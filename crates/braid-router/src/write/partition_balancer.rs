//! Balances a stream's batches that have no partition key across its partitions, by bytes.
//!
//! Round-robin is not enough: writers that alternate between small and large batches would send all
//! the large ones to every second partition.

/// For each partition, the bytes that this router has sent to it in excess of the least loaded one.
#[derive(Default)]
pub(crate) struct PartitionBalancer(Vec<u32>);

impl PartitionBalancer {
    /// Selects the first of `candidates` that has received the fewest bytes. Excluded partitions
    /// accumulate no deficit, so they receive no burst when they return.
    pub fn select_partition(
        &mut self,
        partition_count: u16,
        candidates: impl Iterator<Item = u16>,
        bytes: usize,
    ) -> Option<u16> {
        self.0.resize(partition_count.into(), 0);
        let selected = candidates.min_by_key(|&partition| self.0[usize::from(partition)])?;
        let min_bytes = self.0[usize::from(selected)];
        self.0
            .iter_mut()
            .for_each(|excess_bytes| *excess_bytes = excess_bytes.saturating_sub(min_bytes));
        self.0[usize::from(selected)] = bytes.try_into().unwrap_or(u32::MAX);
        Some(selected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn imbalance_is_at_most_one_batch_for_any_size_pattern() {
        for sizes in [&[7][..], &[1, 12], &[12, 1, 1], &[1, 1, 1, 1, 1, 12]] {
            let (mut balancer, mut sent_bytes) = (PartitionBalancer::default(), [0; 6]);
            for &bytes in sizes.iter().cycle().take(600) {
                sent_bytes[usize::from(balancer.select_partition(6, 0..6, bytes).unwrap())] +=
                    bytes;
                assert!(
                    sent_bytes.iter().max().unwrap() - sent_bytes.iter().min().unwrap() <= 12,
                    "{sent_bytes:?}"
                );
            }
        }
    }

    #[test]
    fn recovered_partition_receives_no_catch_up_burst() {
        let mut balancer = PartitionBalancer::default();
        let mut select_six = |candidates: &[u16]| {
            [(); 6].map(|()| balancer.select_partition(3, candidates.iter().copied(), 10).unwrap())
        };
        assert_eq!(select_six(&[0, 1, 2]), [0, 1, 2, 0, 1, 2]);
        assert_eq!(select_six(&[0, 2]), [0, 2, 0, 2, 0, 2]);
        assert_eq!(select_six(&[0, 1, 2]), [1, 0, 1, 2, 0, 1]);
    }
}
