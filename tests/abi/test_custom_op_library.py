import subprocess

import pytest

from tests.abi import process

LIBRARY = r"""
#include "onnxruntime_c_api.h"
static const OrtApi *api;
static const char *name(const OrtCustomOp *op) { return "Seven"; }
static const char *provider(const OrtCustomOp *op) { return 0; }
static size_t one(const OrtCustomOp *op) { return 1; }
static ONNXTensorElementDataType type(const OrtCustomOp *op, size_t index) { return 1; }
static void *create(const OrtCustomOp *op, const OrtApi *a, const OrtKernelInfo *i) { return &api; }
static void destroy(void *kernel) {}
static void compute(void *kernel, OrtKernelContext *context) {
  OrtValue *output;
  float *data;
  if (!api->KernelContext_GetOutput(context, 0, (int64_t[]){1}, 1, &output) &&
      !api->GetTensorMutableData(output, (void **)&data))
    *data = 7;
}
static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp *op, size_t i) { return 0; }
static OrtCustomOp op = {8, create, name, provider, type, one, type, one, compute, destroy,
                         required, required};
OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  OrtCustomOpDomain *domain;
  api = base->GetApi(24);
  return api->CreateCustomOpDomain("test", &domain) ?: api->CustomOpDomain_Add(domain, &op)
      ?: api->AddCustomOpDomain(options, domain);
}
"""


@pytest.mark.slow
def test_the_callers_custom_ops_run_beside_nxrt(real_headers, tmp_path):
    library = tmp_path / "libseven.so"
    compiler = ["cc", "-shared", "-fPIC", "-I", real_headers, "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=LIBRARY, text=True, check=True)
    output = process.run(f"""
        import nxrt, onnx, onnxruntime as ort
        from tests.abi import fake
        fake.install()
        model = fake.parse("g (float[N] x) => (float[1] y) {{ a = Neg(x) y = test.Seven(a) }}")
        model.opset_import.append(onnx.helper.make_opsetid("test", 1))
        options = ort.SessionOptions()
        options.register_custom_ops_library({str(library)!r})
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        nxrt.enable()
        for create in [nxrt.session, ort.InferenceSession] * 2:
            session = create(model.SerializeToString(), options)
            names = {{part.ep_name for part in session.get_provider_graph_assignment_info()}}
            print(nxrt.get_ep_name() in names, session.run(None, {{"x": fake.X}})[0])
    """)
    assert output.splitlines() == ["True [7.]"] * 4
