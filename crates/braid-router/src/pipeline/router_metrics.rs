//! The router's metrics, shared by all front ends. They are recorded per pipeline, never per entry.

use std::time::Duration;

use braid_protocol::{Output, Reply};
use metrics::{Counter, Histogram, counter, histogram};

use crate::error::Error;

pub(crate) struct RouterMetrics {
    read_duration: Histogram,
    write_duration: Histogram,
    appended_entries: Counter,
    failed_requests: Counter,
}

impl Default for RouterMetrics {
    fn default() -> Self {
        Self {
            read_duration: histogram!("braid_wave_duration_seconds", "kind" => "read"),
            write_duration: histogram!("braid_wave_duration_seconds", "kind" => "write"),
            appended_entries: counter!("braid_appended_entries_total"),
            failed_requests: counter!("braid_failed_requests_total"),
        }
    }
}

impl RouterMetrics {
    pub fn record_pipeline_duration(&self, is_read_only: bool, duration: Duration) {
        if is_read_only { &self.read_duration } else { &self.write_duration }.record(duration);
    }

    pub fn record_results<T>(&self, results: &[Result<(T, Output), Error>]) {
        let (mut appended_count, mut failed_count) = (0_u64, 0_u64);
        for result in results {
            match result {
                Ok((_, Output { reply: Reply::Added { count, .. }, .. })) => {
                    appended_count += u64::from(*count);
                }
                Ok(_) => {}
                Err(error) => failed_count += u64::from(error.is_outage()),
            }
        }
        self.appended_entries.increment(appended_count);
        self.failed_requests.increment(failed_count);
    }
}
