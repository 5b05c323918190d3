//! Overload is back-pressure.

mod budgets;
mod fairness;
mod overload;
mod pinned_memory;
