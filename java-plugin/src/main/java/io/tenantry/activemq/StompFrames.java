package io.tenantry.activemq;

import io.tenantry.TenantryException;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Map;
import java.util.function.Supplier;
import org.apache.activemq.command.Message;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;
import org.apache.activemq.transport.stomp.ProtocolException;
import org.apache.activemq.transport.stomp.Stomp;
import org.apache.activemq.transport.stomp.StompFrame;
import org.apache.activemq.transport.stomp.StompTransport;
import org.apache.activemq.transport.stomp.StompTransportFilter;
import org.apache.activemq.transport.tcp.SslTransport;
import org.apache.activemq.transport.tcp.TcpTransport;

/**
 * Sits between ActiveMQ's STOMP adapter and the socket. It keeps each header value and body inside
 * its own frame, names the kind of each refusal, and notices the frames that the adapter refuses by
 * itself inside a transaction.
 */
final class StompFrames extends TransportFilter {
  /**
   * An uplink sends a transformation header under this name, in case the broker has no plugin to
   * shield it.
   */
  private static final String RELAYED_TRANSFORMATION = "tenantry_transformation";

  private static final String[] TRANSFORMATION_HEADERS = {
    RELAYED_TRANSFORMATION, Stomp.Headers.TRANSFORMATION
  };
  private static final String ERROR_KIND = "tenantry_error";
  private static final String WRAPPING_VERSION = Byte.toString(Wrapping.VERSION);

  private final StompTransport adapter;
  private final Supplier<Client> client;

  /** The broker's error that this thread is passing to the adapter, or null. */
  private final ThreadLocal<Throwable> reported = new ThreadLocal<>();

  /**
   * The thread that is passing the adapter a frame of the transaction {@link #transaction}, or
   * null.
   */
  private volatile Thread inTransaction;

  private String transaction;

  /**
   * The transformation header that was taken from the frame that the adapter is reading, or null.
   */
  private String transformation;

  /** Whether the CONNECT frame offered {@link Wrapping}. */
  private volatile boolean offersWrapping;

  StompFrames(Transport socket, StompTransport adapter, Supplier<Client> client) {
    super(socket);
    this.adapter = adapter;
    this.client = client;
  }

  static StompFrames install(Transport accepted, Supplier<Client> client) {
    StompTransportFilter adapter = accepted.narrow(StompTransportFilter.class);
    if (adapter == null) {
      return StompWebSocket.install(accepted, client);
    }
    StompFrames frames = new StompFrames(adapter.getNext(), adapter, client);
    Internals.insertBelow(adapter, frames);
    // The NIO transports have a parser of their own.
    TcpTransport socket = adapter.narrow(TcpTransport.class);
    if (socket instanceof SslTransport) {
      Internals.setWireFormat(socket, new StompReader(adapter.getWireFormat()));
    }
    return frames;
  }

  /** Passes on a command that the adapter will turn into an ERROR frame about this error. */
  void reporting(Throwable error, Transport towardsAdapter, Object command) throws IOException {
    reported.set(error);
    try {
      towardsAdapter.oneway(command);
    } finally {
      reported.remove();
    }
  }

  @Override
  public void onCommand(Object command) {
    StompFrame frame = (StompFrame) command;
    if (isConnect(frame.getAction()) && client.get() == null) {
      offersWrapping = WRAPPING_VERSION.equals(frame.getHeaders().get(Wrapping.OFFER));
    }
    // The adapter would parse the body by this header. In an uplink's frame it is only a property.
    transformation = null;
    for (String header : TRANSFORMATION_HEADERS) {
      if (frame.getHeaders().containsKey(header) && isUplink()) {
        transformation = frame.getHeaders().remove(header);
      }
    }
    String name = frame.getHeaders().get(Stomp.Headers.TRANSACTION);
    if (name == null || !isPartOfTransaction(frame.getAction())) {
      super.onCommand(command);
      return;
    }
    transaction = name;
    inTransaction = Thread.currentThread();
    try {
      super.onCommand(command);
    } finally {
      inTransaction = null;
    }
  }

  /**
   * Puts the transformation header, which was hidden from the adapter, on the resulting message.
   */
  void restoreTransformation(Message message) {
    if (transformation != null) {
      try {
        message.setProperty(Stomp.Headers.TRANSFORMATION, transformation);
        message.beforeMarshall(null);
      } catch (IOException impossible) {
        throw new UncheckedIOException(impossible);
      }
    }
  }

  private boolean isUplink() {
    Client peer = client.get();
    return peer != null && peer.isUplink();
  }

  /** Whether the client acknowledges a message by its ack header, rather than by its id. */
  boolean hasAckHeaders() {
    return Stomp.V1_2.equals(adapter.getWireFormat().getStompVersion());
  }

  private static boolean isConnect(String action) {
    return Stomp.Commands.CONNECT.equals(action) || Stomp.Commands.STOMP.equals(action);
  }

  private static boolean isPartOfTransaction(String action) {
    return Stomp.Commands.SEND.equals(action)
        || Stomp.Commands.ACK.equals(action)
        || Stomp.Commands.NACK.equals(action);
  }

  @Override
  public void oneway(Object command) throws IOException {
    StompFrame frame = (StompFrame) command;
    if (Stomp.Responses.ERROR.equals(frame.getAction())) {
      onError(frame.getHeaders());
    } else if (Stomp.Responses.CONNECTED.equals(frame.getAction())) {
      onConnected(frame.getHeaders());
    }
    // The adapter escapes every line break in STOMP 1.2, so only NUL needs looking for there.
    boolean escapesLines = Stomp.V1_2.equals(adapter.getWireFormat().getStompVersion());
    for (Map.Entry<String, String> header : frame.getHeaders().entrySet()) {
      String value = header.getValue();
      if (value != null
          && (escapesLines ? value.indexOf(0) >= 0 : !PropertyRules.isPlainValue(value))) {
        header.setValue(escapeWhatTheVersionDoesNot(value));
      }
    }
    // With no length, a reader takes the first NUL for the end of the frame, and the rest for
    // another frame.
    if (!frame.getHeaders().containsKey(Stomp.Headers.CONTENT_LENGTH)
        && holdsNul(frame.getContent())) {
      frame
          .getHeaders()
          .put(Stomp.Headers.CONTENT_LENGTH, Integer.toString(frame.getContent().length));
      // A body with a length would otherwise count as bytes.
      frame.getHeaders().put(Stomp.Headers.AMQ_MESSAGE_TYPE, "text");
    }
    super.oneway(frame);
  }

  private void onConnected(Map<String, String> headers) {
    Client peer = client.get();
    // ActiveMQ's WebSocket sends each frame as text, which would alter a wrapper's bytes.
    boolean carriesBytes = adapter instanceof StompTransportFilter;
    if (offersWrapping && carriesBytes && peer != null && peer.isUplink()) {
      peer.wraps = true;
      headers.put(Wrapping.OFFER, WRAPPING_VERSION);
    }
  }

  private void onError(Map<String, String> headers) {
    String kind = kindOf(reported.get());
    if (kind != null) {
      headers.put(ERROR_KIND, kind);
    }
    Client peer = client.get();
    if (peer != null && inTransaction == Thread.currentThread()) {
      Exception refusal = new ProtocolException(headers.get(Stomp.Headers.Error.MESSAGE));
      peer.transactions.markRollbackOnly(Internals.stompTransaction(adapter, transaction), refusal);
    }
  }

  /** The kind that Tenantry's clients go by, or null for an error of ActiveMQ's own. */
  private static String kindOf(Throwable error) {
    String kind = null;
    for (Throwable cause = error; cause != null; cause = cause.getCause()) {
      if (cause instanceof TenantryException) {
        return ((TenantryException) cause).kind();
      }
      if (cause instanceof Wrapping.Malformed) {
        return "malformed";
      }
      if (Quotas.canNeverPass(cause)) {
        return "too_large";
      }
      kind = cause instanceof SecurityException ? "denied" : kind;
    }
    return kind;
  }

  /**
   * STOMP 1.1 has an escape for a line feed, and 1.2 for a carriage return. None has one for NUL.
   */
  private String escapeWhatTheVersionDoesNot(String value) {
    String version = adapter.getWireFormat().getStompVersion();
    String escaped = value.replace("\0", "\\0");
    if (!Stomp.V1_2.equals(version)) {
      escaped = escaped.replace("\r", "\\r");
    }
    return Stomp.V1_0.equals(version) ? escaped.replace("\n", "\\n") : escaped;
  }

  private static boolean holdsNul(byte[] body) {
    for (int i = 0; body != null && i < body.length; i++) {
      if (body[i] == 0) {
        return true;
      }
    }
    return false;
  }
}
