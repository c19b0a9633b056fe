//! An OTLP receiver that keeps what it is sent, over gRPC or over HTTP.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_server::{
    MetricsService, MetricsServiceServer,
};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{Metric, ResourceMetrics};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, Span};
use parking_lot::Mutex;
use prost::Message;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

#[derive(Debug, Clone, Default)]
pub struct Received {
    pub traces: Vec<ResourceSpans>,
    pub metrics: Vec<ResourceMetrics>,
    /// The last `x-api-key` header that came with traces.
    pub api_key: Option<String>,
}

impl Received {
    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        self.traces.iter().flat_map(|batch| &batch.scope_spans).flat_map(|scope| &scope.spans)
    }

    pub fn named(&self, name: &str) -> Vec<&Span> {
        self.spans().filter(|span| span.name == name).collect()
    }

    /// Its latest export.
    pub fn metric(&self, name: &str) -> Option<&Metric> {
        let scopes = self.metrics.iter().flat_map(|batch| &batch.scope_metrics);
        scopes.flat_map(|scope| &scope.metrics).rfind(|metric| metric.name == name)
    }
}

pub fn attribute(attributes: &[KeyValue], key: &str) -> Option<any_value::Value> {
    attributes.iter().find(|pair| pair.key == key)?.value.clone()?.value
}

/// It serves from threads of its own until the tests end.
#[derive(Clone)]
pub struct Collector {
    pub endpoint: String,
    received: Arc<Mutex<Received>>,
}

impl Collector {
    pub fn grpc() -> Self {
        Self::grpc_on(tonic::transport::Server::builder())
    }

    pub fn grpc_on(mut server: tonic::transport::Server) -> Self {
        Self::start(move |collector, listener| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                listener.set_nonblocking(true).unwrap();
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                server
                    .add_service(TraceServiceServer::new(collector.clone()))
                    .add_service(MetricsServiceServer::new(collector))
                    .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
                    .await
                    .unwrap();
            });
        })
    }

    pub fn http() -> Self {
        Self::http_on(|connection| connection)
    }

    /// `wrap` can add TLS.
    pub fn http_on<S: Read + Write>(wrap: impl Fn(TcpStream) -> S + Send + 'static) -> Self {
        Self::start(move |collector, listener| {
            for connection in listener.incoming() {
                collector.answer_post(wrap(connection.unwrap()));
            }
        })
    }

    pub fn received(&self) -> Received {
        self.received.lock().clone()
    }

    fn start(serve: impl FnOnce(Self, TcpListener) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let collector = Self { endpoint, received: Arc::default() };
        let serving = collector.clone();
        std::thread::spawn(move || serve(serving, listener));
        collector
    }

    /// Hangs up on anything but a POST, as on the preface of HTTP/2.
    fn answer_post(&self, mut connection: impl Read + Write) -> Option<()> {
        let mut reader = BufReader::new(&mut connection);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let after = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
        let mut body = vec![0; after("content-length: ")?.parse().ok()?];
        reader.read_exact(&mut body).ok()?;
        let mut received = self.received.lock();
        if after("POST /v1/traces ").is_some() {
            received.api_key = after("x-api-key: ").map(str::to_owned);
            received.traces.extend(ExportTraceServiceRequest::decode(&*body).ok()?.resource_spans);
        } else if after("POST /v1/metrics ").is_some() {
            let request = ExportMetricsServiceRequest::decode(&*body).ok()?;
            received.metrics.extend(request.resource_metrics);
        }
        let reply = "HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
        connection.write_all(reply.as_bytes()).ok()
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let mut received = self.received.lock();
        let api_key = request.metadata().get("x-api-key");
        received.api_key = api_key.map(|key| key.to_str().unwrap().to_owned());
        received.traces.extend(request.into_inner().resource_spans);
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Collector {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        self.received.lock().metrics.extend(request.into_inner().resource_metrics);
        Ok(Response::new(ExportMetricsServiceResponse::default()))
    }
}
