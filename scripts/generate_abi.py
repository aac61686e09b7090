"""Write nxrt/abi/generated.py from ONNX Runtime's C headers, or verify it with --check.

The wheels ship no headers. conda-forge's onnxruntime-cpp 1.26.0 has them:

    python scripts/generate_abi.py PREFIX/include/onnxruntime/core/session

To use another function, or another member of a struct or an enum, list it below and run this again.
"""

from __future__ import annotations

import argparse
import difflib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

OUTPUT = Path(__file__).resolve().parents[1] / "nxrt" / "abi" / "generated.py"
HEADERS = ("onnxruntime_c_api.h", "onnxruntime_ep_c_api.h")

OLDEST_VERSION = 24
"""nxrt runs on this API version. What came later is looked up only where ORT has it."""

FUNCTIONS = {
    "OrtApiBase": ["GetApi", "GetVersionString"],
    "OrtApi": [
        "AddCustomOpDomain",
        "AddInitializer",
        "AddKeyValuePair",
        "AllocatorAlloc",
        "AllocatorFree",
        "CastTypeInfoToTensorInfo",
        "CloneSessionOptions",
        "CreateCpuMemoryInfo",
        "CreateCustomOpDomain",
        "CreateEnv",
        "CreateKeyValuePairs",
        "CreateMemoryInfo_V2",
        "CreateOpAttr",
        "CreateRunOptions",
        "CreateSessionOptions",
        "CreateStatus",
        "CreateTensorWithDataAsOrtValue",
        "CustomOpDomain_Add",
        "DisableCpuMemArena",
        "DisablePerSessionThreads",
        "ExternalInitializerInfo_GetFileOffset",
        "ExternalInitializerInfo_GetFilePath",
        "FillStringTensor",
        "GetAllocatorWithDefaultOptions",
        "GetDimensions",
        "GetDimensionsCount",
        "GetEpApi",
        "GetErrorCode",
        "GetErrorMessage",
        "GetKeyValue",
        "GetKeyValuePairs",
        "GetModelEditorApi",
        "GetOnnxTypeFromTypeInfo",
        "GetRunConfigEntry",
        "GetSessionOptionsConfigEntries",
        "GetSharedAllocator",
        "GetSymbolicDimensions",
        "GetTensorData",
        "GetTensorElementType",
        "GetTensorElementTypeAndShapeDataReference",
        "GetTensorMutableData",
        "GetTensorSizeInBytes",
        "GetValueInfoName",
        "GetValueInfoTypeInfo",
        "Graph_GetInputs",
        "Graph_GetModelMetadata",
        "Graph_GetModelPath",
        "Graph_GetName",
        "Graph_GetNodes",
        "Graph_GetNumInputs",
        "Graph_GetNumNodes",
        "Graph_GetNumOutputs",
        "Graph_GetOutputs",
        "Graph_GetParentNode",
        "HardwareDevice_Metadata",
        "HardwareDevice_Type",
        "HardwareDevice_VendorId",
        "KernelContext_GetAllocator",
        "KernelContext_GetGPUComputeStream",
        "KernelContext_GetInput",
        "KernelContext_GetOutput",
        "KernelContext_ParallelFor",
        "Logger_LogMessage",
        "ModelMetadataLookupCustomMetadataMap",
        "Node_GetAttributes",
        "Node_GetDomain",
        "Node_GetEpName",
        "Node_GetImplicitInputs",
        "Node_GetInputs",
        "Node_GetName",
        "Node_GetNumAttributes",
        "Node_GetNumImplicitInputs",
        "Node_GetNumInputs",
        "Node_GetNumOutputs",
        "Node_GetNumSubgraphs",
        "Node_GetOperatorType",
        "Node_GetOutputs",
        "Node_GetSinceVersion",
        "Node_GetSubgraphs",
        "OpAttr_GetName",
        "OpAttr_GetTensorAttributeAsOrtValue",
        "OpAttr_GetType",
        "ReadOpAttr",
        "RegisterAllocator",
        "ReleaseAllocator",
        "ReleaseCustomOpDomain",
        "ReleaseEnv",
        "ReleaseExternalInitializerInfo",
        "ReleaseKeyValuePairs",
        "ReleaseModelMetadata",
        "ReleaseOpAttr",
        "ReleaseRunOptions",
        "ReleaseSessionOptions",
        "ReleaseStatus",
        "ReleaseValue",
        "RunOptionsSetTerminate",
        "SessionOptionsAppendExecutionProvider_V2",
        "SetIntraOpNumThreads",
        "SetOptimizedModelFilePath",
        "SyncStream_GetHandle",
        "TensorTypeAndShape_HasShape",
        "UnregisterAllocator",
        "ValueInfo_GetExternalInitializerInfo",
        "ValueInfo_GetInitializerValue",
        "ValueInfo_IsConstantInitializer",
        "ValueInfo_IsFromOuterScope",
    ],
    "OrtEpApi": [
        "CreateEpDevice",
        "CreateHardwareDevice",
        "CreateKernelDefBuilder",
        "CreateKernelRegistry",
        "CreateProfilingEvent",
        "EpDevice_AddAllocatorInfo",
        "EpGraphSupportInfo_AddNodesToFuse",
        "KernelDefBuilder_Build",
        "KernelDefBuilder_SetDomain",
        "KernelDefBuilder_SetExecutionProvider",
        "KernelDefBuilder_SetInputMemType",
        "KernelDefBuilder_SetOperatorType",
        "KernelDefBuilder_SetOutputMemType",
        "KernelDefBuilder_SetSinceVersion",
        "KernelRegistry_AddKernel",
        "MemoryDevice_GetDeviceId",
        "MemoryDevice_GetDeviceType",
        "MemoryDevice_GetMemoryType",
        "MemoryDevice_GetVendorId",
        "MemoryInfo_GetMemoryDevice",
        "ProfilingEventsContainer_AddEvents",
        "ReleaseHardwareDevice",
        "ReleaseKernelDef",
        "ReleaseKernelDefBuilder",
        "ReleaseProfilingEvent",
        "Value_GetMemoryDevice",
    ],
    "OrtModelEditorApi": ["CreateNode"],
}
STRUCTS = {
    "OrtAllocator": ["Alloc", "Free", "Info", "Reserve"],
    "OrtCustomOp": [
        "GetExecutionProviderType",
        "GetInputCharacteristic",
        "GetInputMemoryType",
        "GetInputType",
        "GetInputTypeCount",
        "GetName",
        "GetOutputCharacteristic",
        "GetOutputType",
        "GetOutputTypeCount",
    ],
    "OrtDataTransferImpl": ["CanCopy", "CopyTensors", "Release"],
    "OrtEp": [
        "Compile",
        "CreateProfiler",
        "GetCapability",
        "GetCompiledModelCompatibilityInfo",
        "GetKernelRegistry",
        "GetName",
        "OnRunEnd",
        "OnRunStart",
        "ReleaseNodeComputeInfos",
        "Sync",
    ],
    "OrtEpFactory": [
        "CreateAllocator",
        "CreateDataTransfer",
        "CreateEp",
        "CreateSyncStreamForDevice",
        "GetCustomOpDomains",
        "GetName",
        "GetNumCustomOpDomains",
        "GetSupportedDevices",
        "GetVendor",
        "GetVendorId",
        "GetVersion",
        "IsStreamAware",
        "ReleaseAllocator",
        "ReleaseEp",
        "ValidateCompiledModelCompatibilityInfo",
    ],
    "OrtEpProfilerImpl": ["EndProfiling", "Release", "StartProfiling"],
    "OrtKernelImpl": ["Compute", "Release"],
    "OrtNodeComputeInfo": ["Compute", "CreateState", "ReleaseState"],
    "OrtNodeFusionOptions": ["drop_constant_initializers"],
    "OrtSyncNotificationImpl": ["Activate", "Release", "WaitOnDevice", "WaitOnHost"],
    "OrtSyncStreamImpl": ["CreateNotification", "Flush", "GetHandle", "OnSessionRunEnd", "Release"],
}
ENUMS = {
    "ONNXTensorElementDataType": ["UNDEFINED", "STRING", "COMPLEX64", "COMPLEX128"],
    "ONNXType": ["TENSOR", "SEQUENCE", "MAP", "OPAQUE", "SPARSETENSOR", "OPTIONAL"],
    "OrtAllocatorType": ["DeviceAllocator", "ArenaAllocator"],
    "OrtCompiledModelCompatibility": ["NOT_APPLICABLE", "OPTIMAL", "RECOMPILATION", "UNSUPPORTED"],
    "OrtCustomOpInputOutputCharacteristic": ["REQUIRED", "OPTIONAL"],
    "OrtDeviceMemoryType": ["DEFAULT", "HOST_ACCESSIBLE"],
    "OrtErrorCode": ["ORT_FAIL", "INVALID_ARGUMENT", "RUNTIME_EXCEPTION"],
    "OrtHardwareDeviceType": ["CPU", "GPU"],
    "OrtLoggingLevel": ["INFO", "WARNING", "ERROR"],
    "OrtMemType": ["CPUInput", "CPUOutput", "Default"],
    "OrtMemoryInfoDeviceType": ["CPU", "GPU"],
    "OrtOpAttrType": ["INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS", "TENSOR"],
    "OrtProfilingEventCategory": ["KERNEL"],
}
"""Each member is named by the end of its name."""

_SIZES = {"bool": 1, "int": 4, "uint32": 4}
"""Any other member takes 8 bytes. Each is aligned to its size."""
_SCALARS = {
    "void": "void",
    "bool": "bool",
    "int": "int",
    "int32_t": "int",
    "uint32_t": "uint32",
    "int64_t": "int64",
    "uint64_t": "uint64",
    "size_t": "size",
    "OrtStatusPtr": "status",
}
_POINTERS = {"OrtStatus": "status", "char": "str"}


class HeaderError(Exception):
    """The headers lack a name, or declare it in a way that this parser does not know."""


class Headers:
    """The declarations in the text of ORT's headers."""

    def __init__(self, text: str) -> None:
        self._commented = text
        text = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
        annotation = r"\b_[A-Z]\w*_\b(\((?:[^()]|\([^()]*\))*\))?"
        noise = r"\b(const|NO_EXCEPTION|ORT_ALL_ARGS_NONNULL|ORT_API_CALL)\b"
        self._text = re.sub(f"{annotation}|{noise}", " ", text)
        self._enums = dict(re.findall(r"\benum\s+(\w+)\s*\{(.*?)\}", self._text, re.DOTALL))
        self._callback_types = set(re.findall(r"typedef[^;(]*\(\s*\*\s*(\w+)\s*\)", self._text))

    def since(self, function: str) -> int:
        """The API version in the comment above a function, or 0 if it names none."""
        name = function.removeprefix("Release")
        declared = rf"ORT_API2_STATUS\(\s*{function}\b|ORT_API_T\([^,]+,\s*{function}\b"
        if name != function:
            declared += rf"|ORT_CLASS_RELEASE\({name}\)"
        match = re.search(
            rf"\\since (?:Version )?1\.(\d+)[^/;]*/\s*(?:{declared})", self._commented
        )
        return int(match[1]) if match else 0

    def enum(self, name: str) -> dict[str, int]:
        if name not in self._enums:
            raise HeaderError(f"the headers have no enum {name}")
        members: dict[str, int] = {}
        value = -1
        for entry in _split(self._enums[name]):
            member, _, given = (part.strip() for part in entry.partition("="))
            if given in members:
                value = members[given]
            elif given:
                value = int(given, 0)
            else:
                value += 1
            members[member] = value
        return members

    def declarations(self, struct: str) -> dict[str, tuple[str, str | None]]:
        """Each member in order: its C type, and its parameters if it is a function pointer."""
        match = re.search(rf"\bstruct\s+{struct}\s*\{{(.*?)\}}", self._text, re.DOTALL)
        if not match:
            raise HeaderError(f"the headers have no struct {struct}")
        # The wheels are full builds.
        body = re.sub(
            r"#if defined\(ORT_MINIMAL_BUILD\).*?#else(.*?)#endif", r"\1", match[1], flags=re.DOTALL
        )
        if "#" in body:
            raise HeaderError(f"the layout of {struct} depends on the preprocessor")
        return dict(_declaration(" ".join(text.split())) for text in body.split(";")[:-1])

    def layout(self, struct: str) -> dict[str, tuple[int, str]]:
        """Each member's offset in bytes, and its signature."""
        members, end = {}, 0
        for name, declaration in self.declarations(struct).items():
            size = _SIZES.get(signature := self.signature(*declaration), 8)
            offset = end + -end % size
            members[name], end = (offset, signature), offset + size
        return members

    def signature(self, result: str, parameters: str | None) -> str:
        """A field as "uint32", a function pointer as "status(ptr, size)"."""
        if parameters is None:
            return self._kind(result)
        kinds = [self._kind(parameter) for parameter in _split(parameters)]
        return f"{self._kind(result)}({', '.join(kind for kind in kinds if kind != 'void')})"

    def _kind(self, declaration: str) -> str:
        base = re.findall(r"\w+", re.sub(r"\b(struct|enum)\b", "", declaration))[0]
        depth = declaration.count("*") + declaration.count("[")
        if depth == 1 and "(" not in declaration:
            return _POINTERS.get(base, "ptr")
        if depth or base in self._callback_types:
            return "ptr"
        if base in self._enums:
            return "int"
        if base not in _SCALARS:
            raise HeaderError(f"unknown type in {declaration.strip()!r}")
        return _SCALARS[base]


def _declaration(text: str) -> tuple[str, tuple[str, str | None]]:
    if match := re.fullmatch(r"ORT_API2_STATUS\( ?(\w+) ?,(.*)\)", text):
        return match[1], ("OrtStatus*", match[2])
    if match := re.fullmatch(r"ORT_API_T\(([^,]+), ?(\w+) ?,(.*)\)", text):
        return match[2], (match[1], match[3])
    if match := re.fullmatch(r"ORT_CLASS_RELEASE\((\w+)\)", text):
        return f"Release{match[1]}", ("void", "void*")
    if match := re.fullmatch(r"([^(]+)\( ?\* ?(\w+) ?\) ?\((.*)\)", text):
        return match[2], (match[1], match[3])
    if match := re.fullmatch(r"([\w *]+[ *])(\w+)", text):
        return match[2], (match[1], None)
    raise HeaderError(f"cannot parse the member {text!r}")


def _split(text: str) -> list[str]:
    """Splits at the commas outside parentheses."""
    return [part.strip() for part in re.findall(r"(?:[^,(]|\([^)]*\))+", text) if part.strip()]


def _require(owner: str, missing: Sequence[str]) -> None:
    if missing:
        raise HeaderError(f"{owner} has no {', '.join(missing)}")


def render(
    headers: Headers,
    functions: Mapping[str, Sequence[str]],
    structs: Mapping[str, Sequence[str]],
    enums: Mapping[str, Sequence[str]],
) -> str:
    lines = [
        '"""The slots, offsets and enums of ORT that nxrt uses. '
        'Written by scripts/generate_abi.py."""',
        "",
        "# fmt: off",
        "# ruff: noqa: E501",
        "from enum import IntEnum",
        "",
        f"API_VERSION = {OLDEST_VERSION}",
        "",
        "FUNCTIONS: dict[str, dict[str, tuple[int, str]]] = {",
    ]
    for table, names in functions.items():
        members = headers.declarations(table)
        _require(table, [name for name in names if name not in members])
        lines.append(f'    "{table}": {{')
        for slot, (name, declaration) in enumerate(members.items()):
            if name in names:
                lines.append(f'        "{name}": ({slot}, "{headers.signature(*declaration)}"),')
        lines.append("    },")
    lines += ["}", "", "NEWER_FUNCTIONS: dict[str, int] = {"]
    for names in functions.values():
        versions = {name: headers.since(name) for name in names}
        lines += [f'    "{name}": {v},' for name, v in versions.items() if v > OLDEST_VERSION]
    lines += ["}", "", "STRUCTS: dict[str, dict[str, tuple[int, str]]] = {"]
    for struct, names in structs.items():
        layout = headers.layout(struct)
        _require(struct, [name for name in names if name not in layout])
        lines.append(f'    "{struct}": {{')
        for name, (offset, signature) in layout.items():
            if name in names:
                lines.append(f'        "{name}": ({offset}, "{signature}"),')
        lines.append("    },")
    lines.append("}")
    for enum, endings in enums.items():
        values = headers.enum(enum)
        _require(enum, [end for end in endings if not any(x.endswith(end) for x in values)])
        lines += ["", "", f"class {enum}(IntEnum):"]
        lines += [f"    {x} = {values[x]}" for x in values if x.endswith(tuple(endings))]
    return "\n".join(lines) + "\n"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("headers", type=Path, help=f"the folder that holds {HEADERS[0]}")
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    parser.add_argument("--output", type=Path, default=OUTPUT)
    options = parser.parse_args(arguments)
    try:
        text = "\n".join((options.headers / name).read_text("utf-8") for name in HEADERS)
        module = render(Headers(text), FUNCTIONS, STRUCTS, ENUMS)
        if not options.check:
            options.output.write_text(module)
            return 0
        committed = options.output.read_text()
    except (OSError, HeaderError) as error:
        parser.error(str(error))
    sys.stdout.writelines(
        difflib.unified_diff(
            committed.splitlines(True), module.splitlines(True), str(options.output), "headers"
        )
    )
    return int(committed != module)


if __name__ == "__main__":
    sys.exit(main())
