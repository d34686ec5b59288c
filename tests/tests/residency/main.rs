//! Projections, body transfers and eviction, over a transport of the tests' own.

mod budgets;
mod cache_disk;
mod change_images;
mod convergence;
mod eviction;
mod projections;
mod transport;
