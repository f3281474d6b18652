package io.tenantry.activemq;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.UTFDataFormatException;
import java.nio.BufferUnderflowException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.activemq.util.MarshallingSupport;

/**
 * Reads OpenWire's primitive values with the same bounds on every version of ActiveMQ. It allocates
 * nothing for bytes that the input does not hold, and throws {@link BufferUnderflowException} if
 * the input ends within a value.
 */
final class PrimitiveReader {
  /** The most levels of maps and lists within one value, as on the standalone broker. */
  private static final int MAX_DEPTH = 32;

  /** The most values in all, since one byte of input can become an object on the heap. */
  private static final int MAX_VALUES = 100_000;

  private final ByteBuffer input;
  private int values;

  PrimitiveReader(ByteBuffer input) {
    this.input = input;
  }

  Object value() throws IOException {
    return value(0);
  }

  /** Reads a map that has no type in front of it, as a message's properties are encoded. */
  Map<String, Object> map() throws IOException {
    return map(0);
  }

  private Object value(int depth) throws IOException {
    if (++values > MAX_VALUES) {
      throw new IOException("it has more than " + MAX_VALUES + " values");
    }
    byte type = input.get();
    switch (type) {
      case MarshallingSupport.NULL:
        return null;
      case MarshallingSupport.BOOLEAN_TYPE:
        return input.get() != 0;
      case MarshallingSupport.BYTE_TYPE:
        return input.get();
      case MarshallingSupport.CHAR_TYPE:
        return input.getChar();
      case MarshallingSupport.SHORT_TYPE:
        return input.getShort();
      case MarshallingSupport.INTEGER_TYPE:
        return input.getInt();
      case MarshallingSupport.LONG_TYPE:
        return input.getLong();
      case MarshallingSupport.FLOAT_TYPE:
        return input.getFloat();
      case MarshallingSupport.DOUBLE_TYPE:
        return input.getDouble();
      case MarshallingSupport.STRING_TYPE:
        return text(input.getChar());
      case MarshallingSupport.BIG_STRING_TYPE:
        return text(input.getInt());
      case MarshallingSupport.BYTE_ARRAY_TYPE:
        return bytes(input.getInt());
      case MarshallingSupport.MAP_TYPE:
        return map(below(depth));
      case MarshallingSupport.LIST_TYPE:
        return list(below(depth));
      default:
        throw new IOException("a value has the unknown type " + type);
    }
  }

  private static int below(int depth) throws IOException {
    if (depth == MAX_DEPTH) {
      throw new IOException("a value is nested more than " + MAX_DEPTH + " deep");
    }
    return depth + 1;
  }

  private Map<String, Object> map(int depth) throws IOException {
    Map<String, Object> map = new HashMap<>();
    for (int left = input.getInt(); left > 0; left--) {
      map.put(text(input.getChar()), value(depth));
    }
    return map;
  }

  private List<Object> list(int depth) throws IOException {
    List<Object> list = new ArrayList<>();
    for (int left = input.getInt(); left > 0; left--) {
      list.add(value(depth));
    }
    return list;
  }

  private byte[] bytes(int length) {
    if (length < 0 || length > input.remaining()) {
      throw new BufferUnderflowException();
    }
    byte[] bytes = new byte[length];
    input.get(bytes);
    return bytes;
  }

  /** Reads Java's modified UTF-8, or standard UTF-8. */
  private String text(int length) {
    byte[] bytes = bytes(length);
    try {
      return MarshallingSupport.convertUTF8WithBuf(bytes, new char[length], 0, length);
    } catch (UTFDataFormatException standard) {
      return new String(bytes, UTF_8);
    }
  }
}
