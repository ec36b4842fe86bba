//! Our declarations against libfabric's headers.

use std::process::Command;

use super::abi;

#[test]
#[ignore = "needs libfabric's headers"]
fn real_headers_have_our_layouts_and_numbers() {
    let mut claims =
        Vec::from_iter(abi::CONSTANTS.iter().map(|(name, value)| format!("(long long){name} == {value}")));
    for &(name, field, offset, bytes) in abi::FIELDS.iter().filter(|(_, field, ..)| !field.starts_with('_')) {
        let field = field.trim_start_matches("r#");
        claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
        claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {bytes}"));
    }
    // The library may read or write the whole of those that we allocate.
    let ours = [
        ("fi_mr_attr", size_of::<abi::MrAttr>()),
        ("fi_av_attr", size_of::<abi::AvAttr>()),
        ("fi_cq_attr", size_of::<abi::CqAttr>()),
        ("fi_cq_err_entry", size_of::<abi::CqError>()),
        ("fi_cq_entry", size_of::<usize>()),
        ("fi_msg", size_of::<abi::Msg>()),
        ("fi_msg_rma", size_of::<abi::RmaMsg>()),
        ("fi_rma_iov", size_of::<abi::RmaIov>()),
        ("fi_context2", super::port::CONTROL_OFFSET as usize),
    ];
    claims.extend(ours.map(|(name, bytes)| format!("sizeof(struct {name}) <= {bytes}")));

    // Before 1.18, the options can only be counted on from the last ones that the headers have.
    claims.push(format!("FI_OPT_XPU_TRIGGER + 1 == {}", abi::FI_OPT_CUDA_API_PERMITTED));
    claims.push(format!("FI_OPT_EFA_RNR_RETRY + 2 == {}", abi::FI_OPT_EFA_EMULATED_WRITE));

    let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_ext", "fi_rma"];
    let mut source = headers.map(|header| format!("#include <rdma/{header}.h>\n")).concat();
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
