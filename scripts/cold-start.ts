// Build steps that shorten a Lambda function's cold start.
import { readFile } from 'node:fs/promises';
import { fromBinary, toBinary } from '@bufbuild/protobuf';
import { base64Decode, base64Encode } from '@bufbuild/protobuf/wire';
import { type DescriptorProto, FieldOptionsSchema, FileDescriptorProtoSchema } from '@bufbuild/protobuf/wkt';
import type { Plugin } from 'esbuild';

const BUILTIN_IMPORT_PATTERN = /^import (?:\{([^}]*)\}|(?:\* as )?([\w$]+)) from "(node:[\w/]+)";$/gm;

/**
 * Replaces each static import of a built-in module in the unminified chunk `code` by `process.getBuiltinModule`. An import
 * evaluates every getter of the module, which loads the modules behind them, such as all of Web Crypto.
 */
export function replaceBuiltinImports(code: string): string {
  return code.replace(BUILTIN_IMPORT_PATTERN, (_, names: string | undefined, namespace: string, specifier: string) => {
    const target = names === undefined ? namespace : `{${names.replaceAll(' as ', ': ')}}`;
    return `const ${target} = globalThis.process.getBuiltinModule("${specifier}");`;
  });
}

const FILE_DESCRIPTOR_PATTERN = /(?<=fileDesc\(")[\w+/]+(?=")/;
/** The files that only define options which the broker never reads. */
const UNUSED_DEPENDENCY_PATTERN = /(?<=[[ ])file_google_api_(client|field_behavior|resource)(, |(?=\]))/g;
const UNUSED_IMPORT_PATTERN = /^import \{ file_google_api_(client|field_behavior|resource) \}.*$/gm;

function removeCustomFieldOptions(message: DescriptorProto): void {
  for (const field of message.field) {
    const standardOptions = field.options && toBinary(FieldOptionsSchema, field.options, { writeUnknownFields: false });
    field.options = standardOptions?.length ? fromBinary(FieldOptionsSchema, standardOptions) : undefined;
  }
  message.nestedType.forEach(removeCustomFieldOptions);
}

function trimFileDescriptor(base64: string): string {
  const file = fromBinary(FileDescriptorProtoSchema, base64Decode(base64));
  file.messageType.forEach(removeCustomFieldOptions);
  return base64Encode(toBinary(FileDescriptorProtoSchema, file), 'std_raw');
}

/**
 * Removes Google's annotations of fields from the generated descriptors, which every cold start decodes. Only gRPC
 * reflection serves them, and Lambda has no gRPC.
 */
export const trimDescriptorsPlugin: Plugin = {
  name: 'trim-descriptors',
  setup({ onLoad }): void {
    onLoad({ filter: /lib[\\/]gen[\\/].*_pb\.ts$/ }, async ({ path }) => ({
      loader: 'ts',
      contents: (await readFile(path, 'utf8'))
        .replace(FILE_DESCRIPTOR_PATTERN, trimFileDescriptor)
        .replace(UNUSED_IMPORT_PATTERN, '')
        .replace(UNUSED_DEPENDENCY_PATTERN, ''),
    }));
  },
};
