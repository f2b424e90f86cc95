//! Appends three orders, subscribes to the stream, and consumes the orders in a consumer group.
//!
//! `cargo run -p braid-client --example orders -- 127.0.0.1:6380 [MORE ADDRESSES]`

use braid_client::{Client, Error, Event, Field, Options, Start};

const ITEMS: [&str; 3] = ["tea", "milk", "scones"];

#[tokio::main]
async fn main() -> Result<(), Error> {
    let options = Options { password: std::env::var("BRAID_PASSWORD").ok(), ..Options::default() };
    let client = Client::connect(std::env::args().skip(1), options).await?;
    client.ensure_group("orders", "packers", None).await?;
    let mut subscription = client.subscribe("orders", Start::Now).await?;

    let producer = client.producer("orders");
    for item in ITEMS {
        producer.send([Field::new("item", item)]).await?;
    }
    producer.flush().await?;

    for _ in ITEMS {
        match subscription.next().await? {
            Event::Entry(entry) => println!("saw {}", entry.id),
            Event::Gap(gap) => println!("missed the entries up to {}", gap.through),
        }
    }

    let mut consumer = client.consume("orders", "packers", "first", 100).await?;
    for _ in ITEMS {
        let order = consumer.next().await?;
        println!("packed {}", order.get("item").unwrap_or_default().escape_ascii());
        consumer.ack(&order).await?;
    }
    consumer.flush().await
}
