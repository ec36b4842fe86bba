//! The rest of NCCL's symbols. Left out, each would bind to NVIDIA's library, which would be given our handles.
//!
//! They read no argument, so they declare none.

use std::ffi::c_int;

use crate::errors::{lacks, report};

macro_rules! refuse {
    ($($what:literal: $($name:ident)+;)+) => {
        $($(
            #[unsafe(no_mangle)]
            pub extern "C" fn $name() -> c_int {
                report(stringify!($name), &lacks($what))
            }
        )+)+
    };
}

refuse! {
    "communicators that shrink, grow or are revoked": ncclCommShrink ncclCommGrow ncclCommGetUniqueId ncclCommRevoke;
    "suspending and memory statistics": ncclCommSuspend ncclCommResume ncclCommMemStats;
    "one-sided transfers": ncclPutSignal ncclSignal ncclWaitSignal ncclWinGetUserPtr;
    "encryption": ncclSetEncryption;
    "NCCL's interface to its parameters": ncclParamBind ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64 ncclParamGetStr
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64 ncclParamDumpAll
        ncclResetDebugInit ncclResetDebugInitInternal;
    "the device API": ncclDevCommCreate ncclDevCommDestroy ncclCommQueryProperties
        ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer ncclGetPeerDevicePointer
        ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
        ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement;
}

/// `ncclTeam_t`.
#[repr(C)]
pub struct Team([c_int; 3]);

/// These return no code, so they give a team of no ranks, no slots or no rank.
macro_rules! give_nothing {
    ($($type:ty = $nothing:expr => $($name:ident)+;)+) => {
        $($(
            #[unsafe(no_mangle)]
            pub extern "C" fn $name() -> $type {
                report(stringify!($name), &lacks("the device API"));
                $nothing
            }
        )+)+
    };
}

give_nothing! {
    Team = Team([0; 3]) => ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail ncclTeamWorld;
    c_int = 0 => ncclLLA2ACalcSlots;
    c_int = -1 => ncclTeamRankToLsa ncclTeamRankToWorld;
}
