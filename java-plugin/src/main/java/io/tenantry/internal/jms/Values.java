package io.tenantry.internal.jms;

import java.io.ByteArrayOutputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.nio.BufferUnderflowException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;

/**
 * The bytes that stand for the entries of a map message or the values of a stream message. They do
 * not depend on the provider, on compression or on the order of entries. {@code docs/formats.md}
 * gives the layout.
 */
final class Values {
  /** ActiveMQ lets a map message hold lists and maps. They may nest this deep. */
  private static final int MAX_DEPTH = 32;

  /** ActiveMQ hands out the strings in a nested list or map as objects of this class. */
  private static final String ACTIVEMQ_STRING = "org.fusesource.hawtbuf.UTF8Buffer";

  private Values() {}

  static byte[] encode(Object value) throws IOException {
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    write(new DataOutputStream(bytes), value, 0);
    return bytes.toByteArray();
  }

  static <T> T decode(byte[] bytes, Class<T> type) throws IOException {
    ByteBuffer in = ByteBuffer.wrap(bytes);
    try {
      Object value = read(in, 0);
      if (in.hasRemaining() || !type.isInstance(value)) {
        throw new IOException("it is not one " + type.getSimpleName());
      }
      return type.cast(value);
    } catch (BufferUnderflowException cutShort) {
      throw new IOException("it is cut short", cutShort);
    }
  }

  private static void write(DataOutputStream out, Object value, int depth) throws IOException {
    checkDepth(depth);
    if (value == null) {
      out.write('N');
    } else if (value instanceof Boolean) {
      out.write((Boolean) value ? 'T' : 'F');
    } else if (value instanceof Byte) {
      tag(out, 'b').writeByte((Byte) value);
    } else if (value instanceof Short) {
      tag(out, 's').writeShort((Short) value);
    } else if (value instanceof Character) {
      tag(out, 'c').writeChar((Character) value);
    } else if (value instanceof Integer) {
      tag(out, 'i').writeInt((Integer) value);
    } else if (value instanceof Long) {
      tag(out, 'l').writeLong((Long) value);
    } else if (value instanceof Float) {
      tag(out, 'f').writeFloat((Float) value);
    } else if (value instanceof Double) {
      tag(out, 'd').writeDouble((Double) value);
    } else if (value instanceof byte[]) {
      tag(out, 'B').writeInt(((byte[]) value).length);
      out.write((byte[]) value);
    } else if (value instanceof String || value.getClass().getName().equals(ACTIVEMQ_STRING)) {
      writeString(tag(out, 'S'), value.toString());
    } else if (value instanceof List) {
      tag(out, 'L').writeInt(((List<?>) value).size());
      for (Object item : (List<?>) value) {
        write(out, item, depth + 1);
      }
    } else if (value instanceof Map) {
      writeMap(tag(out, 'M'), (Map<?, ?>) value, depth);
    } else {
      throw new IOException(
          "it holds a " + value.getClass().getName() + ", which JMS does not allow");
    }
  }

  private static DataOutputStream tag(DataOutputStream out, char tag) throws IOException {
    out.write(tag);
    return out;
  }

  /**
   * A Java string need not be valid Unicode, so only its UTF-16 units represent it without loss.
   */
  private static void writeString(DataOutputStream out, String text) throws IOException {
    ByteBuffer units = ByteBuffer.allocate(Math.multiplyExact(text.length(), 2));
    units.asCharBuffer().put(text);
    out.writeInt(text.length());
    out.write(units.array());
  }

  private static void writeMap(DataOutputStream out, Map<?, ?> map, int depth) throws IOException {
    Map<String, Object> sorted = new TreeMap<>();
    for (Map.Entry<?, ?> entry : map.entrySet()) {
      if (!(entry.getKey() instanceof String)) {
        throw new IOException("it holds a map with a key that is not a string");
      }
      sorted.put((String) entry.getKey(), entry.getValue());
    }
    out.writeInt(sorted.size());
    for (Map.Entry<String, Object> entry : sorted.entrySet()) {
      writeString(out, entry.getKey());
      write(out, entry.getValue(), depth + 1);
    }
  }

  private static Object read(ByteBuffer in, int depth) throws IOException {
    checkDepth(depth);
    byte tag = in.get();
    switch (tag) {
      case 'N':
        return null;
      case 'T':
      case 'F':
        return tag == 'T';
      case 'b':
        return in.get();
      case 's':
        return in.getShort();
      case 'c':
        return in.getChar();
      case 'i':
        return in.getInt();
      case 'l':
        return in.getLong();
      case 'f':
        return in.getFloat();
      case 'd':
        return in.getDouble();
      case 'B':
        byte[] bytes = new byte[count(in)];
        in.get(bytes);
        return bytes;
      case 'S':
        return readString(in);
      case 'L':
        List<Object> list = new ArrayList<>();
        for (int left = count(in); left > 0; left--) {
          list.add(read(in, depth + 1));
        }
        return list;
      case 'M':
        Map<String, Object> map = new LinkedHashMap<>();
        for (int left = count(in); left > 0; left--) {
          map.put(readString(in), read(in, depth + 1));
        }
        return map;
      default:
        throw new IOException("it holds a value of the unknown type " + tag);
    }
  }

  private static String readString(ByteBuffer in) {
    char[] units = new char[count(in)];
    in.asCharBuffer().get(units);
    in.position(in.position() + 2 * units.length);
    return new String(units);
  }

  /** Reads a count. Each item takes at least a byte, so a false count cannot claim much memory. */
  private static int count(ByteBuffer in) {
    int count = in.getInt();
    if (count < 0 || count > in.remaining()) {
      throw new BufferUnderflowException();
    }
    return count;
  }

  private static void checkDepth(int depth) throws IOException {
    if (depth > MAX_DEPTH) {
      throw new IOException("its lists and maps nest more than " + MAX_DEPTH + " deep");
    }
  }
}
