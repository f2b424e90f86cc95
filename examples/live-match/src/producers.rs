//! Two independent producers that append to the same stream.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::STREAM;
use crate::api::ApiClient;

/// Each line is `MINUTE|SCORE|KIND|TEXT`.
const COMMENTARY: &str = include_str!("commentary.txt");
/// This many lines are written without delay, so that the first visitor sees some history.
const INITIAL_LINE_COUNT: u64 = 8;
const LINES_PER_ADVERT: u32 = 7;
const ADVERTS: [&str; 3] = [
    "Half-time Tea: still hot after ninety minutes. 好茶配好球。",
    "Offside Umbrellas. Always one step ahead of the rain.",
    "Two scarves for the price of one, in Teal & Amber, for the undecided.",
];

/// Appends the commentary in an endless loop, one line per `line_interval`.
pub async fn produce_commentary(api: &ApiClient, line_interval: Duration) -> Result<()> {
    for (number, line) in (1..).zip(COMMENTARY.lines().cycle()) {
        let parts: Option<[&str; 4]> = Vec::from_iter(line.splitn(4, '|')).try_into().ok();
        let [minute, score, kind, text] =
            parts.with_context(|| format!("invalid commentary line: {line}"))?;
        let fields = json!({ "minute": minute, "score": score, "kind": kind, "text": text });
        append_entry(api, "commentator", number, fields).await?;
        if number >= INITIAL_LINE_COUNT {
            sleep(line_interval).await;
        }
    }
    Ok(())
}

pub async fn produce_adverts(api: &ApiClient, line_interval: Duration) -> Result<()> {
    for (number, text) in (1..).zip(ADVERTS.iter().cycle()) {
        append_entry(api, "adverts", number, json!({ "kind": "advert", "text": text })).await?;
        sleep(line_interval * LINES_PER_ADVERT).await;
    }
    Ok(())
}

/// Uses `producer` and `number` as the idempotency key, so retries on other nodes are deduplicated.
async fn append_entry(
    api: &ApiClient,
    producer: &str,
    number: u64,
    mut fields: Value,
) -> Result<()> {
    let key = number.to_string();
    (fields["producer"], fields["number"]) = (producer.into(), key.as_str().into());
    let entry = json!({ "fields": fields, "idempotency": { "producer": producer, "key": key } });
    api.post_json(&format!("/v1/streams/{STREAM}/entries"), &entry).await?;
    Ok(())
}
