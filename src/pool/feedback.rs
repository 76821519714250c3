//! What tasks tell an adaptive pool.

use super::context;
use super::handle::Pool;
use crate::sched::Feedback;

impl Pool {
    /// Tells an [adaptive](crate::Config::adaptive) pool how the call of the task that runs this
    /// went, and that the call's run time ends here. The first report of an attempt counts. It does
    /// nothing outside this pool's tasks, or in a pool that is not adaptive.
    ///
    /// With no report, a task that returns any value was answered, even if that value is an `Err`.
    /// One that times out, panics, is retried or is [marked](crate::Permit::fail) was overloaded.
    ///
    /// ```
    /// use hotpool::{Config, Feedback, Pool};
    ///
    /// # async fn call() -> u16 { 200 }
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let pool = Pool::new(Config::new(200).adaptive(true))?;
    /// pool.run(async {
    ///     if call().await == 429 {
    ///         pool.report(Feedback::Overloaded);
    ///     }
    /// })
    /// .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn report(&self, feedback: Feedback) {
        if let Some(task) = context::enclosing_in(self.dispatcher().id) {
            self.dispatcher().report(task, feedback, std::time::Duration::ZERO);
        }
    }

    /// Says whether tasks wait in a shared backlog, which an adaptive pool takes as demand.
    #[cfg(feature = "daemon")]
    pub(crate) fn set_backlog_elsewhere(&self, waiting: bool) {
        if self.dispatcher().generation.load().config.adaptive {
            self.dispatcher().turn(|state, _| state.sched.set_backlog_elsewhere(waiting));
        }
    }
}
