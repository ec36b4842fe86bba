//! Numbers that nobody can guess.

use bytemuck::Pod;
use collbench_core::{Error, Result};
use ring::rand::{SecureRandom, SystemRandom};

pub fn random<T: Pod>() -> Result<T> {
    let mut value = T::zeroed();
    let filled = SystemRandom::new().fill(bytemuck::bytes_of_mut(&mut value));
    filled.map(|()| value).map_err(|_| Error::Failed("the system gave no random numbers".into()))
}
