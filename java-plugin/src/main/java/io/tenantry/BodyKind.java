package io.tenantry;

/**
 * How a signer says that its body is to be read. The kind is signed, so that no broker can pass off
 * the bytes of one message as, for example, a serialised object.
 */
public enum BodyKind {
  /** Plain bytes, which is what a signer that states no kind means. */
  BYTES,
  /** UTF-8. */
  TEXT,
  /** The entries of a JMS map message. */
  MAP,
  /** The values of a JMS stream message. */
  STREAM,
  /** A serialised Java object. */
  OBJECT,
  /** No body at all. */
  NONE
}
