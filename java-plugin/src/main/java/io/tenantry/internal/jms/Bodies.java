package io.tenantry.internal.jms;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.tenantry.BodyKind;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Enumeration;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;

/** Turns a JMS body of any kind into bytes, and bytes into a new message of that kind. */
final class Bodies<E extends Exception> {
  private final JmsApi<E> jms;

  Bodies(JmsApi<E> jms) {
    this.jms = jms;
  }

  BodyKind kind(Object message) throws E {
    if (jms.is(message, "TextMessage")) {
      return BodyKind.TEXT;
    } else if (jms.is(message, "BytesMessage")) {
      return BodyKind.BYTES;
    } else if (jms.is(message, "MapMessage")) {
      return BodyKind.MAP;
    } else if (jms.is(message, "StreamMessage")) {
      return BodyKind.STREAM;
    } else if (jms.is(message, "ObjectMessage")) {
      return BodyKind.OBJECT;
    } else if (hasClass(message, "org.apache.activemq.command.ActiveMQBlobMessage")) {
      throw jms.badFormat(
          "a blob message holds only the address of its body; send a bytes message");
    }
    Objects.requireNonNull(message, "message");
    return BodyKind.NONE;
  }

  /** The body as bytes. A bytes or stream message is left ready to be read from its start. */
  byte[] read(Object message, BodyKind kind) throws E {
    try {
      switch (kind) {
        case TEXT:
          return Objects.toString(jms.call(message, "TextMessage.getText"), "").getBytes(UTF_8);
        case BYTES:
          return bytesOf(message);
        case MAP:
          return Values.encode(entriesOf(message));
        case STREAM:
          return Values.encode(valuesOf(message));
        case OBJECT:
          return SerialisedObjects.read(message);
        default:
          return new byte[0];
      }
    } catch (IOException error) {
      throw unusable(kind, error);
    }
  }

  /** A new message of a session, with this body and ready to be read. */
  Object create(Object session, BodyKind kind, byte[] body) throws E {
    try {
      switch (kind) {
        case TEXT:
          return jms.call(session, "Session.createTextMessage", new String(body, UTF_8));
        case BYTES:
          Object bytes = jms.call(session, "Session.createBytesMessage");
          jms.call(bytes, "BytesMessage.writeBytes", (Object) body);
          jms.call(bytes, "BytesMessage.reset");
          return bytes;
        case MAP:
          Object map = jms.call(session, "Session.createMapMessage");
          Map<?, ?> entries = Values.decode(body, Map.class);
          for (Map.Entry<?, ?> entry : entries.entrySet()) {
            jms.call(map, "MapMessage.setObject", entry.getKey(), entry.getValue());
          }
          return map;
        case STREAM:
          Object stream = jms.call(session, "Session.createStreamMessage");
          for (Object value : Values.decode(body, List.class)) {
            jms.call(stream, "StreamMessage.writeObject", value);
          }
          jms.call(stream, "StreamMessage.reset");
          return stream;
        case OBJECT:
          Object object = jms.call(session, "Session.createObjectMessage");
          SerialisedObjects.write(object, body);
          return object;
        default:
          return jms.call(session, "Session.createMessage");
      }
    } catch (IOException error) {
      throw unusable(kind, error);
    }
  }

  /** Like {@code instanceof}, for a class that may not be there to load. */
  static boolean hasClass(Object object, String name) {
    Class<?> type = object == null ? null : object.getClass();
    while (type != null && !type.getName().equals(name)) {
      type = type.getSuperclass();
    }
    return type != null;
  }

  static String describe(BodyKind kind) {
    return kind == BodyKind.NONE ? "no body" : kind.name().toLowerCase(Locale.ROOT);
  }

  private E unusable(BodyKind kind, IOException cause) {
    return jms.badFormat("the " + describe(kind) + " body cannot be used: " + cause.getMessage());
  }

  private byte[] bytesOf(Object message) throws E, IOException {
    jms.call(message, "BytesMessage.reset");
    byte[] body = new byte[Math.toIntExact((Long) jms.call(message, "BytesMessage.getBodyLength"))];
    int read = (Integer) jms.call(message, "BytesMessage.readBytes", (Object) body);
    // A compressed body states its own length, and a reader would get any bytes beyond it too.
    if (Math.max(read, 0) != body.length
        || (Integer) jms.call(message, "BytesMessage.readBytes", (Object) new byte[1]) > 0) {
      throw new IOException("it does not have the length that it states");
    }
    jms.call(message, "BytesMessage.reset");
    return body;
  }

  private Map<Object, Object> entriesOf(Object message) throws E {
    Map<Object, Object> entries = new HashMap<>();
    for (Object name :
        Collections.list((Enumeration<?>) jms.call(message, "MapMessage.getMapNames"))) {
      entries.put(name, jms.call(message, "MapMessage.getObject", name));
    }
    return entries;
  }

  private List<Object> valuesOf(Object message) throws E {
    List<Object> values = new ArrayList<>();
    jms.call(message, "StreamMessage.reset");
    try {
      while (true) {
        values.add(jms.call(message, "StreamMessage.readObject"));
      }
    } catch (Exception end) {
      // JMS marks the end of a stream only by this exception. With a linked one, it is a last value
      // that is cut short, part of which a reader could still get.
      if (!jms.is(end, "MessageEOFException")
          || jms.call(end, "JMSException.getLinkedException") != null) {
        throw end;
      }
    }
    jms.call(message, "StreamMessage.reset");
    return values;
  }
}
