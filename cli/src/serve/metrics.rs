//! What Prometheus can scrape.

use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub struct Metrics {
    registry: Registry,
    decisions: Family<[(&'static str, String); 2], Counter>,
    seconds: Histogram,
    pub nonces: Counter,
    pub connections: Gauge,
    pub dropped: Counter,
    pub broken_files: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("nsgx");
        let (all, seconds) = (&mut registry, Histogram::new(exponential_buckets(0.00025, 4.0, 9)));
        Self {
            decisions: add(all, "decisions", "Requests for a token", Family::default()),
            seconds: add(all, "decision_seconds", "How long they took", seconds),
            nonces: add(all, "nonces", "Nonces given out", Counter::default()),
            connections: add(all, "connections", "Open connections", Gauge::default()),
            dropped: add(all, "dropped_connections", "Those past the limit", Counter::default()),
            broken_files: add(all, "broken_files", "What could not be reloaded", Gauge::default()),
            registry,
        }
    }

    /// `policy` is one that exists, or empty: a client must not be able to add labels.
    pub fn count(&self, policy: String, outcome: &str, time: Duration) {
        self.decisions.get_or_create(&[("policy", policy), ("outcome", outcome.into())]).inc();
        self.seconds.observe(time.as_secs_f64());
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes all");
        text
    }
}
