//! `grpc.health.v1`, answered from the same state as the Health RPC.

use std::sync::Arc;
use std::time::Duration;

use tokio_stream::StreamExt;
use tokio_stream::wrappers::IntervalStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::proto::inference_service_server::SERVICE_NAME;
use crate::state::{Lifecycle, State};

const WATCH_EVERY: Duration = Duration::from_millis(250);

pub struct StandardHealth(pub Arc<State>);

fn serving_status(state: &State, service: &str) -> ServingStatus {
    if !["", SERVICE_NAME].contains(&service) {
        ServingStatus::ServiceUnknown
    } else if state.health() == Lifecycle::Ready {
        ServingStatus::Serving
    } else {
        ServingStatus::NotServing
    }
}

#[tonic::async_trait]
impl Health for StandardHealth {
    type WatchStream = BoxStream<HealthCheckResponse>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match serving_status(&self.0, &request.get_ref().service) {
            ServingStatus::ServiceUnknown => {
                Err(Status::not_found(format!("the only service is {SERVICE_NAME}")))
            }
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (state, service) = (Arc::clone(&self.0), request.into_inner().service);
        let mut last = None;
        let changes =
            IntervalStream::new(tokio::time::interval(WATCH_EVERY)).filter_map(move |_| {
                let status = serving_status(&state, &service);
                let changed = last.replace(status) != Some(status);
                changed.then(|| Ok(HealthCheckResponse { status: status.into() }))
            });
        Ok(Response::new(Box::pin(changes)))
    }
}
