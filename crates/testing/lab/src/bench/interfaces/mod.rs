//! Workloads for Braid's non-RESP interfaces. Streams are populated and verified over RESP.

mod cli;
pub mod grpc;
mod web;

use anyhow::Result;
use braid_harness::Cluster;

use super::driver::Worker;
use super::producer::{self, AppendOptions};
use super::report::Sample;
use super::run::WorkloadRun;
use cli::CliCommand;

#[derive(Clone, Copy)]
pub enum Interface {
    GrpcAppend,
    GrpcRange,
    GrpcSubscribe,
    GrpcConsume,
    HttpAppend,
    HttpRange,
    ServerSentEvents,
    WebSocket,
    CliAdd,
    CliTail,
    CliExport,
    CliImport,
}

pub async fn measure_interface(
    run: &WorkloadRun<'_>,
    interface: Interface,
    cluster: &Cluster,
) -> Result<Sample> {
    let (target, key, batch_size) = (run.target, &*run.target.key, run.entries_per_iteration());
    // Keep the order of `target.addresses`, which is rotated for each run.
    let find_node =
        |&resp_address| cluster.nodes.iter().find(|node| node.resp_address == resp_address);
    let nodes: Vec<_> = target.addresses.iter().filter_map(find_node).collect();
    let http_address = |index: usize| nodes[index % nodes.len()].http_address;
    match interface {
        Interface::GrpcAppend => {
            measure_appends(run, async |index| {
                grpc::Appender::connect(http_address(index), target, batch_size).await
            })
            .await
        }
        Interface::GrpcRange => {
            run.measure_page_reads(async |index| {
                grpc::RangeReader::connect(http_address(index), key).await
            })
            .await
        }
        Interface::GrpcSubscribe => {
            run.measure_page_reads(async |index| {
                grpc::Subscriber::connect(http_address(index), key).await
            })
            .await
        }
        Interface::GrpcConsume => {
            let join_group = async |index| {
                grpc::GroupConsumer::join_group(http_address(index), key, index, batch_size).await
            };
            let mut consumers = run.connect_workers(join_group).await?;
            let fill_stream = async |entry_count| producer::fill_stream(target, entry_count).await;
            let (sample, _) = run.measure_consumers(&mut consumers, fill_stream).await?;
            grpc::GroupConsumer::verify_deliveries(&consumers, target).await.map(|()| sample)
        }
        Interface::HttpAppend => {
            measure_appends(run, async |index| {
                web::HttpAppender::connect(http_address(index), target).await
            })
            .await
        }
        Interface::HttpRange => {
            run.measure_page_reads(async |index| {
                web::RangeReader::connect(http_address(index), key).await
            })
            .await
        }
        Interface::ServerSentEvents => {
            run.measure_page_reads(async |index| {
                Ok(web::SseSubscriber::new(http_address(index), key))
            })
            .await
        }
        Interface::WebSocket => {
            run.measure_page_reads(async |index| {
                Ok(web::WebSocketSubscriber::new(http_address(index), key))
            })
            .await
        }
        Interface::CliAdd => cli::measure_cli(run, CliCommand::Add, cluster, &nodes).await,
        Interface::CliTail => cli::measure_cli(run, CliCommand::Tail, cluster, &nodes).await,
        Interface::CliExport => cli::measure_cli(run, CliCommand::Export, cluster, &nodes).await,
        Interface::CliImport => cli::measure_cli(run, CliCommand::Import, cluster, &nodes).await,
    }
}

async fn measure_appends<W: Worker>(
    run: &WorkloadRun<'_>,
    connect_writer: impl AsyncFn(usize) -> Result<W>,
) -> Result<Sample> {
    let (sample, added_count) =
        run.warm_up_and_measure(&mut run.connect_workers(connect_writer).await?).await?;
    producer::verify_entry_count(run.target, &AppendOptions::from_key(&run.target.key), added_count)
        .await
        .map(|()| sample)
}
