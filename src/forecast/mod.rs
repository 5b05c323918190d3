//! The rules of waiting, and every tuning constant.
//!
//! Nothing here reads a clock, takes a lock or calls the driver. A timeline tells its
//! [`Forecaster`] what it saw and when, and is told who should ask about the oldest submission
//! next, and how soon.

mod forecaster;
mod history;
mod lateness;
mod policy;
pub(crate) mod tuning;
mod yields;

pub(crate) use forecaster::{Check, Forecaster};
pub(crate) use lateness::Away;
pub(crate) use policy::Plan;
pub use policy::WaitPolicy;
pub(crate) use yields::FirstYields;
