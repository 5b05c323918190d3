//! Steps of random programs that need the device to go on.

use cuda_await::{Owned, Result};

use super::World;
use crate::rig::*;

impl World {
    pub async fn add_exclusively(&mut self, queue: usize, buffer: usize) {
        self.holds = Default::default();
        let queue = self.queues[queue].clone();
        let library = promptly(queue.library(|_| Result::<_>::Ok(()))).await;
        let Some(library) = self.check(library) else {
            return;
        };
        let (mut values, kernels) = (self.buffers.remove(buffer), self.rig.kernels.clone());
        let add = queue.exclusive(move |s| {
            s.library(&library)?;
            let len = values.len();
            kernels.add(s, &mut values, len, 1)?;
            Ok(Owned::new(values))
        });
        self.buffers.insert(buffer, promptly(add).await.unwrap());
        self.model[buffer].iter_mut().for_each(|value| *value += 1);
        assert_eq!(
            promptly(self.rig.gpu.exclusive(move || buffer))
                .await
                .unwrap(),
            buffer
        );
    }

    pub async fn open_channel(&mut self, queue: usize) {
        self.holds = Default::default();
        let opened = promptly(self.queues[queue].channel::<u32>(4)).await;
        self.check(opened);
    }
}
