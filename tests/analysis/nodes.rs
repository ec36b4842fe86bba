//! `explain` on clusters that invite a wrong all-clear or a wrong suspect.
