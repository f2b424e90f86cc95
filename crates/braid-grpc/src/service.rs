//! Dispatches the calls of `braid.v1.Braid` to their handlers, each with its call context.

use std::sync::Arc;

use braid_api::server::{Braid, EncodedRangeResponse, EncodedSubscribeResponse};
use braid_api::v1::*;
use braid_http::WebState;
use tonic::{Request, Response, Status, Streaming};

use crate::calls::{append, cluster, consume, groups, read, settings, streams};
use crate::context::CallContext;
use crate::status::Result;
use crate::streaming::ResponseStream;

pub struct ApiService(pub Arc<WebState>);

impl ApiService {
    async fn handle_call<T, R, F: Future<Output = Result<R>>>(
        &self,
        request: Request<T>,
        handler: impl FnOnce(CallContext, T) -> F,
    ) -> Result<Response<R>, Status> {
        let (_, extensions, message) = request.into_parts();
        let context = CallContext::new(&self.0, extensions)?;
        Ok(Response::new(handler(context, message).await?))
    }
}

macro_rules! calls {
    ($($method:ident($request:ty) -> $response:ty = $handler:path;)*) => {
        #[tonic::async_trait]
        impl Braid for ApiService {
            type AppendStreamStream = ResponseStream<AppendResponse>;
            type SubscribeStream = ResponseStream<EncodedSubscribeResponse>;
            type ReadPartitionStream = ResponseStream<EncodedSubscribeResponse>;
            type ConsumeStream = ResponseStream<ConsumeResponse>;

            $(async fn $method(
                &self,
                request: Request<$request>,
            ) -> Result<Response<$response>, Status> {
                self.handle_call(request, $handler).await
            })*
        }
    };
}

calls! {
    append(AppendRequest) -> AppendResponse = append::append_batch;
    append_stream(Streaming<AppendRequest>) -> ResponseStream<AppendResponse> = append::append_stream;
    open_producer(OpenProducerRequest) -> OpenProducerResponse = append::open_producer;
    range(RangeRequest) -> EncodedRangeResponse = read::read_range;
    subscribe(SubscribeRequest) -> ResponseStream<EncodedSubscribeResponse> = read::subscribe_to_stream;
    read_partition(ReadPartitionRequest) -> ResponseStream<EncodedSubscribeResponse> = read::read_partition;
    create_group(CreateGroupRequest) -> CreateGroupResponse = groups::create_group;
    consume(Streaming<ConsumeRequest>) -> ResponseStream<ConsumeResponse> = consume::start_consumer;
    ack(AckRequest) -> AckResponse = groups::ack_entries;
    get_stream_settings(GetStreamSettingsRequest) -> StreamSettings = settings::get_stream_settings;
    update_stream_settings(UpdateStreamSettingsRequest) -> StreamSettings = settings::update_stream_settings;
    get_group_settings(GetGroupSettingsRequest) -> GroupSettings = settings::get_group_settings;
    update_group_settings(UpdateGroupSettingsRequest) -> GroupSettings = settings::update_group_settings;
    get_stream(GetStreamRequest) -> Stream = streams::get_stream;
    list_streams(ListStreamsRequest) -> ListStreamsResponse = streams::list_streams;
    list_groups(ListGroupsRequest) -> ListGroupsResponse = groups::list_groups;
    get_cluster(GetClusterRequest) -> Cluster = cluster::get_cluster;
}
