//! The gRPC front end. A call goes through the `middleware` to its handler in `service`.

pub mod authority;
mod generation;
mod health;
mod message;
mod method;
mod middleware;
mod operator;
pub mod pacing;
mod proto;
mod rank;
mod replies;
mod request_hash;
mod requests;
mod service;
mod status;

use method::Method;
pub use middleware::Middleware;
